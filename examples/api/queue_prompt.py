"""Remove an object through a running ComfyUI's HTTP API, using the graph beside this file.

python queue_prompt.py PHOTO MASK OUT.png [--server http://127.0.0.1:8188]
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import requests
from PIL import Image


def send_request(method: str, url: str, **options: Any) -> requests.Response:
    response = requests.request(method, url, timeout=60, **options)
    if not response.ok:
        sys.exit(f"{url} answered {response.status_code}: {response.text}")
    return response


def select_mask_channel(path: Path) -> str:
    """Return "alpha" for a photo with erased pixels, as the Mask Editor saves it, else "red"."""
    with Image.open(path) as mask:
        is_photo = mask.convert("RGB").getcolors(maxcolors=256) is None
        return "alpha" if is_photo and mask.has_transparency_data else "red"


def main() -> None:
    parser = argparse.ArgumentParser(description="Remove an object through ComfyUI's HTTP API.")
    parser.add_argument("photo", type=Path)
    parser.add_argument(
        "mask", type=Path, help="white on black, or the photo with the object erased"
    )
    parser.add_argument("out", type=Path, help="the PNG file to write")
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    args = parser.parse_args()
    server = args.server.rstrip("/")

    graph = json.loads(Path(__file__).with_name("remove-object.json").read_text())
    graph["mask"]["inputs"]["channel"] = select_mask_channel(args.mask)
    for node, path in (("photo", args.photo), ("mask", args.mask)):
        upload = {"image": (path.name, path.read_bytes())}
        stored = send_request("POST", f"{server}/upload/image", files=upload).json()
        graph[node]["inputs"]["image"] = stored["name"]
    prompt_id = send_request("POST", f"{server}/prompt", json={"prompt": graph}).json()["prompt_id"]

    while not (history := send_request("GET", f"{server}/history/{prompt_id}").json()):
        time.sleep(0.2)
    run = history[prompt_id]
    if not run["status"]["completed"]:
        kind, details = run["status"]["messages"][-1]
        sys.exit(details.get("exception_message", kind))

    saved = run["outputs"]["save"]["images"][0]
    args.out.write_bytes(send_request("GET", f"{server}/view", params=saved).content)
    print(*run["outputs"]["fill"]["text"])


if __name__ == "__main__":
    main()
