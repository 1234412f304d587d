// Every page works without this. It avoids reloads, keeps pages current, and draws the region.
const POLL_INTERVAL_MS = 2000;
const LIVE_INTERVAL_MS = 500;
let pageVersion = 0;

const parsePage = async (response) =>
  new DOMParser().parseFromString(await response.text(), "text/html");

function showError(message) {
  const toast = document.getElementById("toast");
  toast.replaceChildren(Object.assign(document.createElement("span"), { textContent: message }));
  Object.assign(toast, { hidden: false, className: "toast error", onclick: () => (toast.hidden = true) });
}

async function submitForm(form, submitter) {
  const body = new URLSearchParams(new FormData(form, submitter));
  const response = await fetch(form.action, { method: "POST", body });
  if (!response.ok) return showError(await response.text());
  const url = new URL(response.url);
  const newDocument = await parsePage(response);
  if (!newDocument.getElementById("page")) return location.assign(url);
  pageVersion++;
  const batchId = document.querySelector("[data-batch]")?.dataset.batch;
  const isSameBatch = batchId === newDocument.querySelector("[data-batch]")?.dataset.batch;
  // Samples that were left out of the other groups stay so.
  for (const { name, value } of document.querySelectorAll(".group [type=checkbox]:not(:checked)")) {
    const isSubmittedGroup = name.split(".")[0] === submitter?.name.split(".")[0];
    const checkbox = newDocument.querySelector(`[name="${name}"][value="${value}"]`);
    if (checkbox && isSameBatch && !isSubmittedGroup) checkbox.checked = false;
  }
  document.getElementById("page").replaceWith(newDocument.getElementById("page"));
  document.title = newDocument.title;
  if (url.pathname !== location.pathname || !isSameBatch) scrollTo(0, 0);
  url.searchParams.delete("change");
  history.replaceState(null, "", url);
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.closest("#page")) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const groupButton = document.activeElement.closest(".new-label input")?.nextElementSibling;
  const submitter = event.submitter?.name ? event.submitter : (groupButton ?? event.submitter);
  await submitForm(form, submitter).catch(() => showError("The node is not responding."));
  form.ariaBusy = null;
});

// Replace the elements that have data-poll. One with data-reload stands in for a whole page.
async function refreshElements() {
  const elements = document.querySelectorAll("[data-poll]");
  if (document.hidden || !elements.length) return;
  const version = pageVersion;
  const response = await fetch(elements[0].dataset.poll);
  if (response.redirected) return location.assign(response.url);
  const newDocument = await parsePage(response);
  if (!response.ok || version !== pageVersion) return;
  for (const element of elements) {
    const newElement = newDocument.getElementById(element.id);
    if (!newElement && "reload" in element.dataset) return location.reload();
    if (newElement && newElement.textContent !== element.textContent) element.replaceWith(newElement);
  }
}

async function refreshLiveViews() {
  for (const image of document.hidden ? [] : document.querySelectorAll("[data-live]")) {
    const url = new URL(image.src);
    url.searchParams.set("at", Date.now());
    image.src = url;
    await image.decode().catch(() => {});
  }
}

async function repeatForever(action, intervalMs) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    await action();
  }
}

const setDisconnected = (value) => () => document.body.classList.toggle("disconnected", value);
repeatForever(() => refreshElements().then(setDisconnected(false), setDisconnected(true)), POLL_INTERVAL_MS);
repeatForever(refreshLiveViews, LIVE_INTERVAL_MS);

addEventListener("pointerdown", (start) => {
  const frame = start.target.closest("[data-draw]");
  if (!frame) return;
  const bounds = frame.getBoundingClientRect();
  const toFractions = (first, second, origin, size) =>
    [first, second].map((value) => Math.min(1, Math.max(0, (value - origin) / size))).sort((a, b) => a - b);
  frame.setPointerCapture(start.pointerId);
  frame.onlostpointercapture = () => (frame.onpointermove = null);
  frame.onpointermove = (move) => {
    const [left, right] = toFractions(start.x, move.x, bounds.x, bounds.width);
    const [top, bottom] = toFractions(start.y, move.y, bounds.y, bounds.height);
    for (const [edge, value] of Object.entries({ left, top, right, bottom })) {
      frame.closest("form").elements[edge].value = value.toFixed(2);
    }
    const insets = [top, 1 - right, 1 - bottom, left];
    frame.querySelector(".region").style.inset = insets.map((value) => `${100 * value}%`).join(" ");
  };
});
