const REFRESH_INTERVAL_MS = 2000;
// After an HTTP error, so that a stale password does not exhaust the rate limit.
const RETRY_INTERVAL_MS = 30000;
const REQUEST_TIMEOUT_MS = 15000;

// Replace <main>, preserving the checkboxes, scroll positions and focus.
function replaceContent(newMain) {
  const states = [...document.querySelectorAll("main [id]")].map(
    ({ id, checked, scrollLeft }) => ({ id, checked, scrollLeft }),
  );
  const focusedId = document.activeElement.id;
  document.querySelector("main").replaceWith(newMain);
  for (const { id, ...state } of states) Object.assign(document.getElementById(id) ?? {}, state);
  document.getElementById(focusedId)?.focus({ preventScroll: true });
}

async function refreshPage() {
  if (document.hidden || !getSelection().isCollapsed) return;
  const url = location.origin + location.pathname; // fetch rejects a URL that has credentials
  const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (!response.ok) throw response;
  const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  replaceContent(newDocument.querySelector("main"));
  document.body.className = "";
}

async function pollNode() {
  let delayMs = REFRESH_INTERVAL_MS;
  try {
    await refreshPage();
  } catch (error) {
    document.body.className = "disconnected";
    if (error.status) delayMs = RETRY_INTERVAL_MS;
  }
  setTimeout(pollNode, delayMs);
}

setTimeout(pollNode, REFRESH_INTERVAL_MS);
