// Shares this page's progress and typed classes with the index and its other pages.
// Firefox gives each local file its own storage, so the index, in a hidden frame, relays them.
const indexFrame = document.querySelector("#index-frame");
let summaries = mergeSummaries(data.collection);

// Returns the model's classes, and then the typed classes of all pages in order of first use.
function getClassNames() {
  const typedClasses = Object.values(summaries).flatMap((summary) => summary.typedClasses);
  typedClasses.sort((a, b) => a.createdAt - b.createdAt);
  return [...new Set([...data.classes, ...typedClasses.map(({ name }) => name)])];
}

function listTypedClasses() {
  const usedNames = new Set(items.filter((item) => item.label && !isRemoved(item)).map((item) => item.label));
  const knownClasses = Object.values(summaries).flatMap((summary) => summary.typedClasses);
  return [...usedNames]
    .filter((name) => !data.classes.includes(name))
    .map((name) => knownClasses.find((known) => known.name === name) ?? { name, createdAt: Date.now() });
}

const postSummaries = () => indexFrame?.contentWindow.postMessage(summaries, "*");

function publishSummary() {
  const { updatedAt = 0, ...publishedSummary } = summaries[data.key] ?? {};
  const summary = { status: getReviewStatus(), pendingCount: items.filter(isPending).length, typedClasses: listTypedClasses() };
  if (JSON.stringify(summary) === JSON.stringify(publishedSummary)) return;
  const update = { [data.key]: { ...summary, updatedAt: Math.max(Date.now(), updatedAt + 1) } };
  summaries = { ...mergeSummaries(data.collection, update), ...update };
  postSummaries();
}

function connectToIndex(onUpdate) {
  const receiveSummaries = (newSummaries) => {
    summaries = { ...summaries, ...mergeSummaries(data.collection, newSummaries) };
    onUpdate();
  };
  addEventListener("storage", () => receiveSummaries({}));
  if (!indexFrame) return;
  addEventListener("message", (event) => { if (event.source === indexFrame.contentWindow) receiveSummaries(event.data); });
  addEventListener("focus", postSummaries);
  indexFrame.onload = postSummaries;
  indexFrame.src = "./index.html";
}
