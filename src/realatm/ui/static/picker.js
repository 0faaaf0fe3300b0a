// Selection of the timestamp, the time range and the crop rectangle on the input frame.

import { coalesceCalls, fetchImage, getElement } from "./server.js";

const CROP_FIELDS = ["x", "y", "width", "height"];
const MIN_DRAG_DISTANCE = 4; // CSS pixels; a shorter drag counts as a click
const form = getElement("options");
const canvas = getElement("frame");
const scrubber = getElement("scrubber");
let scene;
let dragState;

// Timestamps are rounded down, because a later timestamp would select the next frame.
const floorToMillisecond = (seconds) => Math.floor(seconds * 1000 + 1e-6) / 1000;
const getFrameTimestamp = (index) => floorToMillisecond(Math.min(index / scene.frameRate, scene.lastTimestamp));
const getSelectedTimestamp = () => getFrameTimestamp(scrubber.valueAsNumber);
const dispatchChangeEvent = () => form.dispatchEvent(new Event("change"));

// Return the selected timestamp in seconds, clamped to the selected time range.
export function getPreviewTimestamp() {
  const start = form.elements.start.valueAsNumber || 0;
  const end = form.elements.end.valueAsNumber || Infinity;
  const lastFrameIndex = Math.ceil(end * scene.frameRate - 1e-6) - 1;
  return Math.max(Math.min(getSelectedTimestamp(), getFrameTimestamp(lastFrameIndex)), start);
}

const loadFrame = coalesceCalls(async () => {
  const frame = await fetchImage(`${scene.path}/frame`, { moment: getSelectedTimestamp() });
  Object.assign(canvas, { width: frame.width, height: frame.height });
  canvas.style.setProperty("--aspect", frame.width / frame.height);
  canvas.getContext("2d").drawImage(frame, 0, 0);
  frame.close();
});

function showSelectedFrame() {
  getElement("time").value = `${getSelectedTimestamp().toFixed(2)} s`;
  loadFrame();
}

function updateCropOverlay() {
  const [x, y, width, height] = CROP_FIELDS.map((name) => form.elements[name].valueAsNumber);
  getElement("crop-overlay").hidden = [x, y, width, height].some(Number.isNaN);
  Object.assign(getElement("crop-overlay").style, {
    left: `${(100 * x) / scene.width}%`,
    top: `${(100 * y) / scene.height}%`,
    width: `${(100 * width) / scene.width}%`,
    height: `${(100 * height) / scene.height}%`,
  });
}

// Set the crop fields to `[x, y, width, height]`, or clear them if `values` is omitted.
function setCrop(values = []) {
  CROP_FIELDS.forEach((name, index) => (form.elements[name].value = values[index] ?? ""));
  updateCropOverlay();
}

// Convert a drag along one axis from client coordinates to `[offset, length]` in frame pixels.
// Both are even, since most video players require even dimensions.
function computeCropInterval(dragStart, dragEnd, canvasOffset, canvasLength, frameLength) {
  const [start, end] = [Math.min(dragStart, dragEnd), Math.max(dragStart, dragEnd)].map((position) => {
    const halfPosition = Math.round((((position - canvasOffset) / canvasLength) * frameLength) / 2);
    return 2 * Math.min(Math.max(halfPosition, 0), Math.floor(frameLength / 2));
  });
  return [start, end - start];
}

function handlePointerMove(event) {
  if (!dragState || Math.hypot(event.clientX - dragState.x, event.clientY - dragState.y) < MIN_DRAG_DISTANCE) return;
  const bounds = canvas.getBoundingClientRect();
  const [x, width] = computeCropInterval(dragState.x, event.clientX, bounds.left, bounds.width, scene.width);
  const [y, height] = computeCropInterval(dragState.y, event.clientY, bounds.top, bounds.height, scene.height);
  if (!width || !height) return;
  setCrop([x, y, width, height]);
  dragState.hasChangedCrop = true;
}

// Show the first frame of `newScene`, and reset the time range and the crop.
export function showScene(newScene) {
  scene = newScene;
  scrubber.max = Math.round(scene.lastTimestamp * scene.frameRate);
  scrubber.value = 0;
  form.elements.start.value = form.elements.end.value = "";
  setCrop();
  showSelectedFrame();
}

getElement("picker").onpointerdown = (event) => {
  dragState = { x: event.clientX, y: event.clientY };
  getElement("picker").setPointerCapture(event.pointerId);
};
getElement("picker").onpointermove = handlePointerMove;
getElement("picker").onlostpointercapture = () => {
  if (dragState?.hasChangedCrop) dispatchChangeEvent();
  dragState = undefined;
};
getElement("clear-crop").onclick = () => {
  setCrop();
  dispatchChangeEvent();
};
getElement("set-start").onclick = () => {
  form.elements.start.value = getSelectedTimestamp() || "";
  dispatchChangeEvent();
};
getElement("set-end").onclick = () => {
  const nextFrameIndex = scrubber.valueAsNumber + 1; // the end of the range is exclusive
  form.elements.end.value = nextFrameIndex > scrubber.max ? "" : getFrameTimestamp(nextFrameIndex);
  dispatchChangeEvent();
};
scrubber.oninput = showSelectedFrame;
for (const name of CROP_FIELDS) form.elements[name].oninput = updateCropOverlay;
