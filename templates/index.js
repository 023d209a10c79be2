// Shows each page's progress. In a page's hidden frame, it also stores and returns the summaries.
const collectionKey = document.querySelector("table").dataset.collection;

function renderProgress() {
  const summaries = mergeSummaries(collectionKey);
  const counts = { "Done": 0, "Started": 0, "Unsaved": 0, "Not started": 0 };
  for (const cell of document.querySelectorAll("[data-page]")) {
    const { status = "Not started", pendingCount } = summaries[cell.dataset.page] ?? {};
    counts[status]++;
    cell.dataset.status = status;
    cell.textContent = pendingCount && status !== "Not started" ? `${status}, ${pendingCount} left` : status;
  }
  const descriptions = Object.entries(counts).map(([status, count]) => `${count} ${status.toLowerCase()}`);
  document.querySelector("#progress").textContent = descriptions.join(", ");
}

addEventListener("message", (event) => {
  const isSameSite = location.protocol === "file:" || event.origin === location.origin;
  if (event.source === parent && isSameSite) parent.postMessage(mergeSummaries(collectionKey, event.data), "*");
});
for (const eventName of ["pageshow", "storage", "focus"]) addEventListener(eventName, renderProgress);
renderProgress();
