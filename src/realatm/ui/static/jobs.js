// The list of restoration jobs, with their progress and download links.

import { buildUrl, fetchJson, getElement, postRequest, showError } from "./server.js";

const POLL_INTERVAL_MILLISECONDS = 300;
const STATE_LABELS = { waiting: "Waiting…", done: "Done", cancelled: "Cancelled; nothing was kept", failed: "Failed" };
const rows = [];
let pollTimer;

export const hasActiveJob = () => getElement("restore").disabled;

const isActive = (job) => job.state === "waiting" || job.state === "running";

// Return a running job's status text: its frame count, remaining time and pass number.
function formatProgress(job) {
  if (!job.done) return "Starting…";
  const parts = [job.total ? `Frame ${job.done} of ${Math.max(job.total, job.done)}` : `Frame ${job.done}`];
  if (job.secondsLeft !== null) {
    const seconds = Math.ceil(job.secondsLeft);
    parts.push(`about ${seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`} left`);
  }
  return parts.join(", ") + (job.pass ? ` in pass ${job.pass} of several` : "");
}

function createRow(jobIndex) {
  const row = getElement("job-template").content.firstElementChild.cloneNode(true);
  row.querySelector("button").onclick = () => postRequest(`runs/${jobIndex}/cancel`).catch(showError);
  row.querySelector("a").href = buildUrl(`runs/${jobIndex}/result`);
  getElement("jobs").prepend(row);
  return row;
}

function renderJob(job, jobIndex) {
  const row = (rows[jobIndex] ??= createRow(jobIndex));
  const progressBar = row.querySelector("progress");
  row.className = job.state;
  row.querySelector("b").textContent = job.name;
  row.querySelector(".state").textContent = STATE_LABELS[job.state] ?? formatProgress(job);
  row.querySelector(".notes").textContent = job.notes.join("\n");
  row.querySelector("a").hidden = job.state !== "done";
  progressBar.hidden = row.querySelector("button").hidden = !isActive(job);
  if (job.total && job.done) progressBar.value = job.done / job.total;
}

// Refresh the job list, and schedule another refresh while any job is active.
export async function pollJobs() {
  clearTimeout(pollTimer);
  const jobs = await fetchJson("runs");
  jobs.forEach(renderJob);
  getElement("restore").disabled = jobs.some(isActive);
  if (hasActiveJob()) pollTimer = setTimeout(() => pollJobs().catch(showError), POLL_INTERVAL_MILLISECONDS);
}

export async function startJob(scene, fields) {
  getElement("restore").disabled = true;
  try {
    await postRequest(`${scene.path}/runs`, fields);
  } finally {
    await pollJobs();
  }
}
