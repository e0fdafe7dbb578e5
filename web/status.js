// Shows each pack node's `text` output, or its error, on the node, and removes stale previews.
//
// The frontend discards node outputs on a page reload, and applies a running job's outputs to
// whichever tab is active. Statuses are therefore kept in sessionStorage, keyed by the workflow
// tab that queued the job.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NODE_TYPE_PREFIX = "ProgressiveInpaint";
const WIDGET_NAME = "status";
const IMAGE_PREVIEW_WIDGET_NAME = "$$canvas-image-preview";
const WIDGET_MARGIN = 10;
const TEXT_STYLE = "font: 14px/18px sans-serif; white-space: pre-wrap; overflow-wrap: anywhere;";

// Websocket events can precede the HTTP response that returns their job's id.
let pendingSubmissions = Promise.resolve();

const isPackNodeType = (type) => type?.startsWith(NODE_TYPE_PREFIX);
const getJobKey = (promptId) => `${NODE_TYPE_PREFIX}.job.${promptId}`;
const readStatuses = (tabKey) => JSON.parse(sessionStorage.getItem(tabKey)) ?? {};

/** Two tabs can share a graph id, and a new tab can reuse a closed tab's path. */
function getActiveTabKey() {
  const path = app.extensionManager.workflow.activeWorkflow?.path;
  return `${NODE_TYPE_PREFIX}.tab.${app.rootGraph.id}.${path}`;
}

/** Yields [execution id, node] for this pack's nodes, including those in subgraphs. */
function* iteratePackNodes(graph = app.rootGraph, idPrefix = "") {
  for (const node of graph.nodes) {
    if (node.subgraph) yield* iteratePackNodes(node.subgraph, `${idPrefix}${node.id}:`);
    else if (isPackNodeType(node.type)) yield [`${idPrefix}${node.id}`, node];
  }
}

/** Uses a temporary element, because the widget's own is detached while it is off screen. */
function measureTextHeight(text, width) {
  const element = document.createElement("div");
  element.style.cssText = `${TEXT_STYLE} position: fixed; width: ${width}px;`;
  element.textContent = text;
  document.body.append(element);
  const height = element.offsetHeight;
  element.remove();
  return height;
}

function addStatusWidget(node) {
  const element = document.createElement("div");
  element.className = "progressive-inpaint-status";
  element.style.cssText = `${TEXT_STYLE} color: var(--input-text); overflow-y: auto;`;
  let height = 0;
  const updateHeight = () => {
    const width = node.size[0] - 2 * WIDGET_MARGIN;
    height = measureTextHeight(element.textContent, width) + 2 * WIDGET_MARGIN;
  };
  const widget = node.addDOMWidget(WIDGET_NAME, "progressiveInpaintStatus", element, {
    serialize: false, // Excluded from the API graph.
    hideOnZoom: false,
    hideInPanel: true,
    margin: WIDGET_MARGIN,
    getValue: () => element.textContent,
    setValue(text) {
      element.textContent = text;
      updateHeight();
    },
    getMinHeight: () => height,
    getMaxHeight: () => height,
    afterResize: updateHeight,
  });
  widget.serialize = false; // Excluded from the saved workflow.
}

function renderStatuses() {
  const statuses = readStatuses(getActiveTabKey());
  for (const [executionId, node] of iteratePackNodes()) {
    const widget = node.widgets?.find(({ name }) => name === WIDGET_NAME);
    if (widget) widget.value = statuses[executionId] ?? "";
  }
  app.canvas.setDirty(true, true);
}

/** Calls `update(statuses, event detail, isActiveTab)` for the tab that queued the event's job. */
function addJobListener(eventType, update) {
  api.addEventListener(eventType, async ({ detail }) => {
    await pendingSubmissions;
    const tabKey = sessionStorage.getItem(getJobKey(detail.prompt_id));
    if (!tabKey) return;
    const statuses = readStatuses(tabKey);
    update(statuses, detail, tabKey === getActiveTabKey());
    sessionStorage.setItem(tabKey, JSON.stringify(statuses));
    renderStatuses();
  });
}

/** Records the active tab for each queued job. No frontend event carries both. */
function trackSubmissions() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const tabKey = getActiveTabKey();
    const usesPack = !iteratePackNodes().next().done;
    const response = queuePrompt.apply(this, args);
    if (usesPack) {
      const recorded = response.then((job) => {
        sessionStorage.setItem(getJobKey(job.prompt_id), tabKey);
      });
      pendingSubmissions = Promise.allSettled([pendingSubmissions, recorded]).then(() => {});
    }
    return response;
  };
}

function removeImagePreview(node) {
  node.imgs = undefined;
  const widget = node.widgets?.find(({ name }) => name === IMAGE_PREVIEW_WIDGET_NAME);
  if (widget) node.removeWidget(widget);
}

/** Removes the status and live preview of every node that is not cached for the new job. */
function clearStaleResults(statuses, { nodes: cachedIds }, isActiveTab) {
  for (const executionId of Object.keys(statuses)) {
    if (!cachedIds.includes(executionId)) delete statuses[executionId];
  }
  if (!isActiveTab) return;
  for (const [executionId, node] of iteratePackNodes()) {
    if (!cachedIds.includes(executionId)) removeImagePreview(node);
  }
}

/** Removes an earlier run's images from the nodes downstream of a failed pack node. */
function clearDownstreamImages({ node_id: failedId, prompt_id }) {
  const failedNode = new Map(iteratePackNodes()).get(failedId);
  if (!failedNode) return;
  const idPrefix = failedId.slice(0, failedId.lastIndexOf(":") + 1);
  const nodes = new Set([failedNode]);
  for (const node of nodes) {
    for (const slot of node.outputs.keys()) {
      for (const target of node.getOutputNodes(slot) ?? []) nodes.add(target);
    }
    if (!node.images?.some(({ type }) => type !== "input")) continue;
    // The event updates the frontend's output store; the canvas keeps its own copy.
    const executionId = `${idPrefix}${node.id}`;
    const output = { images: [] };
    api.dispatchCustomEvent("executed", { node: executionId, prompt_id, output });
    removeImagePreview(node);
  }
}

app.registerExtension({
  name: "ProgressiveInpaint.Status",

  setup() {
    trackSubmissions();
    // Every graph load ends with this action. afterConfigureGraph runs before the tab changes.
    app.extensionManager.workflow.$onAction(({ name, after }) => {
      if (name === "openWorkflow") after(renderStatuses);
    });
    addJobListener("execution_cached", clearStaleResults);
    addJobListener("executed", (statuses, { node, output }) => {
      if (output?.text) statuses[node] = output.text.join("\n");
    });
    addJobListener("execution_error", (statuses, error, isActiveTab) => {
      statuses[error.node_id] = `Failed: ${error.exception_message.trim()}`;
      if (isActiveTab) clearDownstreamImages(error);
    });
    for (const eventType of ["execution_success", "execution_error", "execution_interrupted"]) {
      addJobListener(eventType, (_, job) => sessionStorage.removeItem(getJobKey(job.prompt_id)));
    }
  },

  nodeCreated(node) {
    if (isPackNodeType(node.comfyClass)) addStatusWidget(node);
  },
});
