"""One tree as a wheel, a git install and a node pack, each with only what it declares."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NODE_REQUIREMENTS = (ROOT / "requirements.txt").read_text().split()
MAY_IMPORT = {
    "files": set(),
    "models": set(),
    "pipeline": {"models"},
    "nodes": {"pipeline", "models"},
    "training": {"pipeline", "models", "files"},
    "cli": {"training", "pipeline", "models", "files"},
}
NODE_PACKAGES = {"torch", "numpy", "PIL", "safetensors", "einops"}
OPTIONAL_PACKAGES = {"spandrel", "spandrel_extra_arches"}  # imported only for a LaMa or MAT file
HOST_MODULES = {"comfy", "comfy_api", "comfy_execution", "folder_paths", "server", "latent_preview"}
# The Registry prohibits eval, exec, installing packages and obfuscation. Its scanner, which matches
# text even in comments, also holds a release back for the rest.
FLAGGED_CODE = re.compile(
    r"(?<![\w.])(?:eval|exec|compile)\(|pip install|subprocess|os\.(?:system|popen|environ|getenv)"
    r"|importlib|__import__|runpy|marshal|pickle\.load|b64decode|rm -rf"
    r"|urllib|urlopen|aiohttp|import (?:requests|socket|http)|\.(?:connect|bind)\(|fetch\("
)


def run_command(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and k[:4] != "GIT_"}
    return subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=300
    )


def check_command(*command, **options):
    process = run_command(*command, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def resolve_distributions(requirements, extras=(), results=None):
    """The installed distributions that the requirements pull in, by name and extras."""
    results = {} if results is None else results
    for required in map(Requirement, requirements):
        key = (required.name, *sorted(required.extras))
        applies = not required.marker or any(
            required.marker.evaluate({"extra": extra}) for extra in ("", *extras)
        )
        if applies and key not in results:
            results[key] = metadata.distribution(required.name)
            resolve_distributions(results[key].requires or [], required.extras, results)
    return results


def create_environment(directory, requirements):
    """A virtual environment of links to those packages alone. Returns its scripts directory."""
    venv.create(directory, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": directory})
    for distribution in resolve_distributions(requirements).values():
        listed = distribution.read_text("RECORD").splitlines()
        for name in {line.split(",")[0].split("/")[0] for line in listed} - {"..", "__pycache__"}:
            link = Path(paths["purelib"], name)
            if not link.is_symlink():
                link.symlink_to(distribution.locate_file(name))
    return Path(paths["scripts"])


def list_files(*options):
    names = check_command("git", "ls-files", "-z", "-co", *options, cwd=ROOT).stdout.split("\0")
    return {name for name in names if (ROOT / name).is_file()}


def copy_tree(target, names=None):
    """Copy `names`, by default the files that a clone would have if the tree were committed."""
    for name in names or list_files("--exclude-standard"):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name)
    return target


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = copy_tree(tmp_path_factory.mktemp("source"))
    check_command(
        sys.executable, "-m", "build", "--no-isolation", cwd=source
    )  # by way of the sdist
    return next((source / "dist").glob("*.whl"))


@pytest.fixture
def git_url(tmp_path):
    clone = copy_tree(tmp_path / "any name")
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "-"]):
        check_command("git", *author, *command, cwd=clone)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_installed_command_fills_with_only_its_declared_dependencies(request, tmp_path, origin):
    scripts = create_environment(tmp_path / "env", [*PROJECT["dependencies"], "setuptools"])
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--no-index")
    check_command(*pip, "--no-build-isolation", request.getfixturevalue(origin), cwd=tmp_path)

    hole = np.zeros((64, 64), bool)
    hole[24:40, 24:40] = True
    Image.fromarray(np.where(hole, 255, 90).astype(np.uint8)).save(tmp_path / "photo.png")
    Image.fromarray(hole).save(tmp_path / "mask.png")
    command = scripts / "progressive-inpaint"
    check_command(command, "fill", "photo.png", "mask.png", "-o", "out.png", cwd=tmp_path)
    assert np.allclose(Image.open(tmp_path / "out.png"), 90, atol=20)

    if origin == "wheel":
        refused = run_command(command, "evaluate", ".", cwd=tmp_path)
        assert refused.returncode == 1
        assert 'pip install ".[train]"' in refused.stderr


def test_wheel_holds_every_module_the_weights_and_the_recipes(wheel):
    sources = [path for part in MAY_IMPORT for path in (ROOT / part).rglob("*.py")]
    recipes = list((ROOT / "training/recipes").glob("*.toml"))
    required = [*sources, *recipes, ROOT / "__init__.py", ROOT / "models/bundled.safetensors"]
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {path.stem for path in recipes} >= {"default", "paper", "dmfn", "smoke"}
    assert {
        f"progressive_inpaint/{path.relative_to(ROOT).as_posix()}" for path in required
    } <= names
    assert not [name for name in names if "/tests/" in name]


def list_published_files():
    """Return the paths that the Comfy Registry gets: those of a clone, less `.comfyignore`."""
    clone = list_files("--exclude-standard")
    return clone - list_files("-i", "--exclude-from=.comfyignore", "--", *clone)


def test_published_files_are_only_what_the_nodes_need():
    published = list_published_files()
    assert {name.split("/")[0] for name in published} == {
        *("__init__.py", "install.py", "pyproject.toml", "requirements.txt"),
        *("README.md", "CHANGELOG.md", "LICENSE"),
        *("examples", "models", "nodes", "pipeline", "web"),
    }
    assert "models/bundled.safetensors" in published
    assert any(name.startswith("examples/input/") for name in published)


def test_published_code_has_nothing_that_the_registry_flags():
    sources = [name for name in list_published_files() if name.endswith((".py", ".js"))]
    assert "nodes/__init__.py" in sources
    matches = {name: FLAGGED_CODE.findall((ROOT / name).read_text("utf-8")) for name in sources}
    assert {name: results for name, results in matches.items() if results} == {}


def test_published_pack_installs_and_detects_corrupt_weights(tmp_path):
    python = create_environment(tmp_path / "env", NODE_REQUIREMENTS) / "python"
    comfy = tmp_path / "ComfyUI 画像"
    pack = copy_tree(comfy / "custom_nodes/any-name.v2", list_published_files())
    assert (
        "ready" in check_command(python, "install.py", cwd=pack, PYTHONIOENCODING="cp1252").stdout
    )
    assert (comfy / "models/progressive_inpaint").is_dir()

    (pack / "models/bundled.safetensors").write_bytes(b"a truncated download")
    process = run_command(python, "install.py", cwd=pack)
    assert process.returncode == 1
    assert "bundled.safetensors" in process.stderr
    assert "Traceback" not in process.stderr


def list_imports(part):
    """The project's parts, and the outside packages, that the files of `part` import."""
    inside, outside = set(), set()
    for path in (ROOT / part).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                outside |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                outside.add(node.module.split(".")[0])
            elif isinstance(node, ast.ImportFrom) and path.parents[node.level - 1] == ROOT:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                inside |= {name.split(".")[0] for name in names} & MAY_IMPORT.keys()
    return inside - {part}, outside - sys.stdlib_module_names


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    inside, outside = list_imports(part)
    assert inside <= MAY_IMPORT[part]
    assert not outside & {*MAY_IMPORT, "progressive_inpaint"}
    assert part == "nodes" or not outside & HOST_MODULES


@pytest.mark.parametrize("part", ["nodes", "pipeline", "models"])
def test_the_nodes_need_only_the_five_packages(part):
    assert list_imports(part)[1] - HOST_MODULES - OPTIONAL_PACKAGES <= NODE_PACKAGES


def test_requirements_are_the_five_packages_and_the_wheel_has_them_too():
    assert set(NODE_REQUIREMENTS) == {"torch", "numpy", "pillow", "safetensors", "einops"}
    assert set(NODE_REQUIREMENTS) <= set(PROJECT["dependencies"])


def test_a_missing_package_of_the_train_extra_is_recognized():
    from progressive_inpaint.cli import TRAIN_EXTRA

    declared = {Requirement(line).name for line in PROJECT["optional-dependencies"]["train"]}
    assert set(TRAIN_EXTRA) == declared
