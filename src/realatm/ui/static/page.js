// The entry point: opens scenes and dispatches form changes.
// File names and messages are only ever assigned as text, never as HTML.

import { hasActiveJob, pollJobs, startJob } from "./jobs.js";
import { getPreviewTimestamp, showScene } from "./picker.js";
import { clearError, coalesceCalls, fetchJson, getElement, postRequest, sendRequest, showError } from "./server.js";
import { createPreview, hasPreview, loadPreviewFrames } from "./viewer.js";

const form = getElement("options");
let scene;
let previewFieldsJson; // the fields of the latest preview request

const getFormFields = () => Object.fromEntries(new FormData(form));
const createOptionElements = (names) => names.map((name) => new Option(name, name));

const updateCommand = coalesceCalls(async () => {
  try {
    getElement("command").textContent = (await fetchJson(`${scene.path}/command`, getFormFields())).command;
  } catch (error) {
    getElement("command").textContent = "";
    throw error;
  }
});

// Request a new preview if a field that affects fusion has changed. Strength and format do not affect it.
function updatePreview() {
  const { strength, format, ...fusionFields } = getFormFields();
  const previewFields = { ...fusionFields, moment: getPreviewTimestamp() };
  if (JSON.stringify(previewFields) === previewFieldsJson) return;
  previewFieldsJson = JSON.stringify(previewFields);
  clearError();
  createPreview(scene, previewFields, hasActiveJob());
}

// Update the controls that depend on whether the output is a video or a still.
function updateOutputControls() {
  const outputType = form.elements.result.value;
  form.elements.format.replaceChildren(...createOptionElements(scene.formats[outputType]));
  form.elements.stabilise.disabled = outputType === "still";
}

function handleFormChange() {
  updatePreview();
  updateCommand();
}

// Load the scene that is selected in the list. On failure, reselect the previous scene.
async function openScene() {
  const index = getElement("scenes").selectedIndex;
  const path = `scenes/${index}`;
  const metadata = await fetchJson(path).catch((error) => {
    getElement("scenes").selectedIndex = scene?.index ?? -1;
    throw error;
  });
  if (index !== getElement("scenes").selectedIndex) return;
  const { rate: frameRate, lastMoment: lastTimestamp, ...otherMetadata } = metadata;
  scene = { ...otherMetadata, frameRate, lastTimestamp, index, path };
  const durationText = scene.isClip ? `, ${(lastTimestamp + 1 / frameRate).toFixed(1)} s` : "";
  getElement("metadata").textContent = `${scene.width}×${scene.height}${durationText}`;
  getElement("welcome").hidden = true;
  document.querySelector("main").hidden = false;
  for (const fieldset of document.querySelectorAll(".clip-only")) fieldset.hidden = fieldset.disabled = !scene.isClip;
  if (!scene.isClip) form.elements.result.value = "video";
  previewFieldsJson = undefined;
  showScene(scene);
  updateOutputControls();
  handleFormChange();
}

async function updateSceneList(names, selectedIndex) {
  getElement("scenes").replaceChildren(...createOptionElements(names));
  getElement("scenes").hidden = !names.length;
  getElement("scenes").selectedIndex = selectedIndex;
  if (names.length) await openScene();
}

// Upload the single file in `files`, and open it as a scene.
async function uploadFile(files) {
  if (files.length !== 1) throw new Error("expected one file; for a directory or several frames, run realatm ui PATH");
  const [file] = files;
  clearError();
  getElement("upload-status").textContent = `Opening ${file.name}…`;
  try {
    const { scenes } = await postRequest("scenes", { name: file.name }, { body: file });
    await updateSceneList(scenes, scenes.length - 1);
  } finally {
    getElement("upload-status").textContent = "";
  }
}

async function startRestoration() {
  clearError();
  await startJob(scene, getFormFields());
  // Requesting an unfinished preview again moves it behind the job in the server's queue.
  if (!hasPreview()) createPreview(scene, JSON.parse(previewFieldsJson), true);
}

// Create a workspace unless the URL names one, then load its models, jobs and scenes.
async function initializePage() {
  if (!location.hash) {
    const { key, inputIsElsewhere } = await (await sendRequest("/workspaces", { method: "POST" })).json();
    history.replaceState(null, "", `#${key}`);
    getElement("workspace-hint").hidden = !inputIsElsewhere;
  }
  const { scenes, models, model } = await fetchJson("");
  form.elements.model.replaceChildren(new Option("Automatic", ""), ...createOptionElements(models));
  form.elements.model.value = model;
  await pollJobs();
  await updateSceneList(scenes, 0);
}

const initialization = initializePage().catch(showError);
const openFiles = (files) => initialization.then(() => uploadFile(files)).catch(showError);

form.onchange = form.elements.format.onchange = handleFormChange;
form.elements.result.onchange = updateOutputControls;
form.elements.strength.oninput = () => {
  getElement("strength-value").value = form.elements.strength.value;
  loadPreviewFrames();
};
getElement("scenes").onchange = () => openScene().catch(showError);
getElement("restore").onclick = () => startRestoration().catch(showError);
getElement("open").onclick = getElement("welcome").onclick = () => getElement("file").click();
getElement("file").onchange = () => {
  openFiles([...getElement("file").files]);
  getElement("file").value = ""; // so that selecting the same file again fires a change event
};
document.ondragover = document.ondragleave = (event) => {
  event.preventDefault();
  document.body.classList.toggle("drag-over", event.type === "dragover");
};
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("drag-over");
  const isDirectory = event.dataTransfer.items[0]?.webkitGetAsEntry()?.isDirectory;
  openFiles(isDirectory ? [] : [...event.dataTransfer.files]);
};
window.onhashchange = () => location.reload();
