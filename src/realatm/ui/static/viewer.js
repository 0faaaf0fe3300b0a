// The preview viewer, which draws the input left of a movable divider and the restored frame right of it.

import { coalesceCalls, fetchImage, fetchJson, getElement, postRequest, showError } from "./server.js";

const MAX_LOOP_FRAME_RATE = 30; // frames per second; a preview has few frames, so a faster clip loops in slow motion
const viewer = getElement("viewer");
const canvas = getElement("comparison");
const strengthInput = getElement("options").elements.strength;
let abortController;
let currentPreview;

const isVerifying = () => currentPreview?.isStill && getElement("verify").checked;

// Draw the selected frame, the current frame of the loop, or the verification sheet.
function drawComparison() {
  const preview = currentPreview;
  if (!preview?.restoredFrames[preview.selectedIndex]) return;
  const elapsedFrames = Math.floor((performance.now() / 1000) * Math.min(preview.frameRate, MAX_LOOP_FRAME_RATE));
  const isLooping = getElement("play").checked && preview.isLoaded;
  const index = isLooping ? elapsedFrames % preview.frameCount : preview.selectedIndex;
  const sheet = isVerifying() && preview.verificationSheet;
  const [input, restored] = sheet ? [sheet, sheet] : [preview.inputFrames[index], preview.restoredFrames[index]];
  const cssWidth = `${input.width * getElement("zoom").value}px`;
  if (canvas.style.width !== cssWidth || canvas.width !== input.width || canvas.height !== input.height) {
    Object.assign(canvas, { width: input.width, height: input.height });
    canvas.style.width = cssWidth;
    viewer.scrollTo((viewer.scrollWidth - viewer.clientWidth) / 2, (viewer.scrollHeight - viewer.clientHeight) / 2);
  }
  const dividerX = Math.round((canvas.width * getElement("divider").value) / 100);
  const context = canvas.getContext("2d");
  context.drawImage(restored, 0, 0);
  if (dividerX > 0 && !sheet) {
    context.drawImage(input, 0, 0, dividerX, canvas.height, 0, 0, dividerX, canvas.height);
    context.fillStyle = "white";
    context.fillRect(dividerX, 0, 1, canvas.height);
  }
}

function runAnimationLoop() {
  if (getElement("play").checked) drawComparison();
  requestAnimationFrame(runAnimationLoop);
}

// Return the status text of a loaded preview. `report` is the restoration report line, and may be empty.
function formatStatus(report) {
  const prefix = report ? `Found here: ${report}. ` : "";
  if (isVerifying()) return `${prefix}Red marks detail that the two halves do not share, so do not rely on it.`;
  if (currentPreview.matchesFullRun) return `${prefix}The full run gives this picture.`;
  return `${prefix}The full run has more frames to go on.`;
}

// Fetch the preview's frames at the current strength, the selected frame first. Stop early if the strength changes.
export const loadPreviewFrames = coalesceCalls(async () => {
  const preview = currentPreview;
  if (!preview) return;
  const parameters = { strength: strengthInput.value };
  const options = { signal: abortController.signal };
  const path = `previews/${preview.id}`;
  const otherIndices = [...Array(preview.frameCount).keys()].filter((index) => index !== preview.selectedIndex);
  preview.isLoaded = false;
  for (const index of [preview.selectedIndex, ...otherIndices]) {
    preview.inputFrames[index] ??= await fetchImage(`${path}/before/${index}`, {}, options);
    const restored = await fetchImage(`${path}/after/${index}`, parameters, options);
    preview.restoredFrames[index]?.close();
    preview.restoredFrames[index] = restored;
    if (currentPreview !== preview) return;
    drawComparison();
    viewer.ariaBusy = false;
    viewer.dataset.strength = parameters.strength;
    if (otherIndices.length) getElement("status").textContent = "Making the loop…";
    if (strengthInput.value !== parameters.strength) return;
  }
  preview.isLoaded = true;
  if (isVerifying()) {
    getElement("status").textContent = "Stacking each half…";
    preview.verificationSheet = await fetchImage(`${path}/check`, parameters, options);
    drawComparison();
  }
  const { report } = await fetchJson(`${path}/report`, parameters, options);
  getElement("status").textContent = formatStatus(report);
});

// Abort the current preview and request a new one. `isQueued` means that it has to wait for a running job.
export async function createPreview(scene, fields, isQueued) {
  abortController?.abort();
  abortController = new AbortController();
  currentPreview = undefined;
  viewer.ariaBusy = true;
  getElement("status").textContent = isQueued
    ? "The preview waits until the restoration has ended."
    : "Making the preview…";
  try {
    const response = await postRequest(`${scene.path}/previews`, fields, { signal: abortController.signal });
    currentPreview = {
      id: response.number,
      frameCount: response.length,
      selectedIndex: response.moment,
      matchesFullRun: response.exact,
      frameRate: scene.frameRate,
      isStill: fields.result === "still",
      inputFrames: [],
      restoredFrames: [],
    };
    getElement("play").disabled = currentPreview.frameCount === 1;
    getElement("play").parentElement.hidden = currentPreview.isStill;
    getElement("verify").parentElement.hidden = !currentPreview.isStill;
    loadPreviewFrames();
  } catch (error) {
    if (error.name === "AbortError") return;
    getElement("status").textContent = "There is no preview of these choices.";
    showError(error);
  }
}

export const hasPreview = () => currentPreview !== undefined;

canvas.onpointerdown = canvas.onpointermove = (event) => {
  if (event.buttons !== 1) return;
  getElement("divider").value = (100 * event.offsetX) / canvas.clientWidth;
  drawComparison();
};
getElement("divider").oninput = getElement("zoom").onchange = getElement("play").onchange = drawComparison;
getElement("verify").onchange = loadPreviewFrames;
runAnimationLoop();
