// The HTTP client for the workspace whose key is the URL fragment, and the error banner.

export const getElement = (id) => document.getElementById(id);

// Return the URL of the workspace endpoint `path`, with `parameters` as its query string.
export function buildUrl(path, parameters = {}) {
  return `/workspaces/${encodeURIComponent(location.hash.slice(1))}/${path}?${new URLSearchParams(parameters)}`;
}

// Return the response to a request, or throw an error with the server's message if the request fails.
export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("no response from realatm ui; check that it is running");
  });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export async function fetchJson(path, parameters, options) {
  return (await sendRequest(buildUrl(path, parameters), options)).json();
}

export function postRequest(path, parameters, options) {
  return fetchJson(path, parameters, { method: "POST", ...options });
}

export async function fetchImage(path, parameters, options) {
  const response = await sendRequest(buildUrl(path, parameters), options);
  return createImageBitmap(await response.blob());
}

// Show `error` in the banner. Aborted requests are ignored.
export function showError(error) {
  if (error.name === "AbortError") return;
  getElement("error").textContent = `realatm: ${error.message}`;
  getElement("error").hidden = false;
}

export function clearError() {
  getElement("error").textContent = "";
  getElement("error").hidden = true;
}

// Wrap the async `task` so that runs never overlap. Calls made during a run are coalesced into one further run.
export function coalesceCalls(task) {
  let isRunning = false;
  let isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    while (isPending) {
      isPending = false;
      await task().catch(showError);
    }
    isRunning = false;
  };
}
