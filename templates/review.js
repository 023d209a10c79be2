// The review state. Edits are an ordered list: undo removes the last one, and a reload replays them.
const data = JSON.parse(document.getElementById("data").textContent);
const isTimeline = "seconds" in data;
const storageKey = `twoview review ${data.key}`;
const initialItems = [
  ...(data.suggested ?? []).map(([start, end]) => ({ type: "suggestion", start, end })),
  ...data.predictions.map((prediction) => ({ type: "prediction", ...prediction })),
  ...data.annotations.map((annotation) => ({ type: "annotation", ...annotation })),
];
const UNSAVED_PLAYBACK_SECONDS = 5;
// Persisted in localStorage. Every save of one `session` has a higher `revision`, and replaces the earlier ones.
let reviewState = {
  session: `page-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`,
  revision: 0,
  edits: [],
  playedIntervals: [],
  savedDecisions: "",
  savedSeconds: 0,
};
// An item's `status` is "", "accepted", "rejected" or, for an annotation, "deleted".
let items;
let isFullyReviewed;

function replayEdits() {
  items = initialItems.map((item, id) => ({ ...item, id, status: "" }));
  isFullyReviewed = false;
  for (const edit of reviewState.edits) {
    if ("isFullyReviewed" in edit) isFullyReviewed = edit.isFullyReviewed;
    else items[edit.id] = { ...items[edit.id], ...edit };
  }
}

function loadState() {
  reviewState = readStorage(storageKey) ?? reviewState;
  replayEdits();
}

const saveState = () => writeStorage(storageKey, reviewState);
const needsDecision = (item) => item.type === "prediction" || item.type === "suggestion";
const isPending = (item) => needsDecision(item) && !item.status;
const isRemoved = (item) => item.status === "rejected" || item.status === "deleted";
const isModified = (item) => ["label", "start", "end"].some((name) => item[name] !== initialItems[item.id][name]);

// Returns the value of the `twoview_decision` column for `item`, or "" if nothing was decided.
function getDecision(item) {
  if (item.type === "suggestion") return "";
  if (item.type === "added") return isRemoved(item) ? "" : "added";
  if (isRemoved(item)) return item.status;
  if (item.type === "annotation") return isModified(item) ? "edited" : "";
  if (!isTimeline) return item.isAssigned ? "assigned" : item.status;
  return item.status && isModified(item) ? "adjusted" : item.status;
}

function mergeIntervals(intervals) {
  const mergedIntervals = [];
  for (const [start, end] of [...intervals].sort((a, b) => a[0] - b[0])) {
    const lastInterval = mergedIntervals.at(-1);
    if (lastInterval && start <= lastInterval[1]) lastInterval[1] = Math.max(lastInterval[1], end);
    else mergedIntervals.push([start, end]);
  }
  return mergedIntervals;
}

// Both arguments are sorted and disjoint.
function subtractIntervals(intervals, removedIntervals) {
  const remainders = [];
  let firstIndex = 0;
  for (let [start, end] of intervals) {
    while (firstIndex < removedIntervals.length && removedIntervals[firstIndex][1] <= start) firstIndex++;
    for (let i = firstIndex; i < removedIntervals.length && removedIntervals[i][0] < end; i++) {
      remainders.push([start, removedIntervals[i][0]]);
      start = removedIntervals[i][1];
    }
    remainders.push([start, end]);
  }
  return remainders.filter(([start, end]) => end - start > 0.01);
}

// Returns the played and decided intervals, minus those of pending predictions.
// A pending prediction is neither an event nor background.
function computeAnnotatedRanges() {
  if (!isTimeline) return [];
  const toInterval = (item) => [item.start, item.end];
  const decidedItems = items.filter((item) => item.status === "accepted" && item.type !== "annotation");
  const decidedPredictions = initialItems.filter((item, id) => item.type === "prediction" && items[id].status);
  const decidedIntervals = [...decidedItems, ...decidedPredictions].map(toInterval);
  const reviewedIntervals = isFullyReviewed ? [[0, data.seconds]] : [...reviewState.playedIntervals, ...decidedIntervals];
  const pendingIntervals = items.filter((item) => item.type === "prediction" && isPending(item)).map(toInterval);
  return subtractIntervals(mergeIntervals(reviewedIntervals), mergeIntervals(pendingIntervals));
}

const computeAnnotatedSeconds = () => computeAnnotatedRanges().reduce((total, [start, end]) => total + end - start, 0);
const serializeDecisions = () => JSON.stringify([isFullyReviewed, items.filter((item) => item.status || getDecision(item))]);

function markSaved() {
  reviewState.savedDecisions = serializeDecisions();
  reviewState.savedSeconds = computeAnnotatedSeconds();
  saveState();
}

function hasUnsavedWork() {
  const hasUnsavedEdits = reviewState.revision ? serializeDecisions() !== reviewState.savedDecisions : reviewState.edits.length > 0;
  return hasUnsavedEdits || computeAnnotatedSeconds() > reviewState.savedSeconds + UNSAVED_PLAYBACK_SECONDS;
}

function getReviewStatus() {
  if (hasUnsavedWork()) return "Unsaved";
  if (!reviewState.revision) return "Not started";
  return items.some(isPending) ? "Started" : "Done";
}
