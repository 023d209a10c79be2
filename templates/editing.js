// The selection, and the commands that edit the review.
const CONTEXT_SECONDS = 1;
const MIN_EVENT_SECONDS = 0.02;
const NEW_EVENT_SECONDS = 1;
let selectedId = null;
let isSelectionNew = false;  // whether the selected event was just added
let isSortedByTime = false;

// Returns the items by start time, or else: suggestions, predictions by ascending score, annotations.
function getSortedItems() {
  const getSortKey = (item) => isSortedByTime ? 0 : item.type === "suggestion" ? -1 : item.score ?? 2;
  const listedItems = items.filter((item) => item.type !== "added" || !isRemoved(item));
  return listedItems.sort((a, b) => getSortKey(a) - getSortKey(b) || a.start - b.start);
}

function setSelection(id) {
  selectedId = id ?? null;
  isSelectionNew = false;
}

function selectItem(id, shouldPlay = true) {
  setSelection(id);
  const item = items[id];
  if (item && isTimeline) {
    const contextSeconds = item.type === "suggestion" ? 0 : CONTEXT_SECONDS;
    seek(item.start - contextSeconds);
    centerDetailView(item);
    stopTime = item.end + contextSeconds;
  }
  if (item && shouldPlay) playVideo();
  renderPage();
}

function moveSelection(offset) {
  const sortedItems = getSortedItems();
  const index = sortedItems.indexOf(items[selectedId]);
  const nextIndex = index < 0 ? 0 : (index + offset + sortedItems.length) % sortedItems.length;
  if (sortedItems.length) selectItem(sortedItems[nextIndex].id);
}

function selectNextPendingItem() {
  const sortedItems = getSortedItems();
  const index = Math.max(0, sortedItems.indexOf(items[selectedId]));
  const pendingItem = [...sortedItems.slice(index), ...sortedItems].find(isPending);
  if (pendingItem) selectItem(pendingItem.id);
  else showMessage("All items are reviewed. Save the CSV file.");
}

// Selects the pending suggestion around the added event `item`, without moving the playhead.
function leaveAddedEvent(item) {
  const suggestion = items.find((other) => other.type === "suggestion" && isPending(other) && other.start <= item.end && item.start <= other.end);
  setSelection(suggestion?.id);
  renderPage();
}

function applyEdit(edit) {
  reviewState.edits.push(edit);
  replayEdits();
  saveState();
  showMessage("");
  renderPage();
}

// Applies `changes` to `item`. This accepts a prediction, and restores a deleted annotation.
const editItem = (item, changes) => applyEdit({ id: item.id, ...changes, status: item.type === "annotation" ? "" : "accepted" });

function acceptItem() {
  const item = items[selectedId];
  if (!item) return;
  if (item.type === "added") return leaveAddedEvent(item);
  if (item.status !== "accepted" && (needsDecision(item) || isRemoved(item))) editItem(item, {});
  selectNextPendingItem();
}

function rejectItem() {
  const item = items[selectedId];
  if (!item) return;
  if (item.type === "annotation") return showMessage("This is an existing annotation. Press X to delete it.");
  applyEdit({ id: item.id, status: "rejected" });
  if (item.type === "added") leaveAddedEvent(item);
  else selectNextPendingItem();
}

function deleteItem() {
  if (items[selectedId]?.type === "annotation") applyEdit({ id: selectedId, status: "deleted" });
  else rejectItem();
}

// Returns whether a class key adds an event. It relabels a new event only until the playhead leaves it.
function shouldAddEvent() {
  const item = items[selectedId];
  if (!item || item.type === "suggestion") return true;
  return isSelectionNew && !(item.start <= getTime() && getTime() < item.end);
}

function assignLabel(label) {
  if (shouldAddEvent()) addEvent(label);
  else editItem(items[selectedId], { label, isAssigned: true });
}

// Returns the bounds of `item` with `boundary` at `time`, or null if they are invalid. A point moves.
function moveBoundary(item, boundary, time) {
  if (item.start === item.end) return { start: time, end: time };
  const { start, end } = { ...item, [boundary]: time };
  return end - start < MIN_EVENT_SECONDS ? null : { start, end };
}

// Sets the selected item's `boundary` ("start" or "end") to the playhead's time.
function setBoundary(boundary) {
  const item = items[selectedId];
  if (!item || item.type === "suggestion") return showMessage("No event is selected. Press M to add one.");
  const extendedItem = boundary === "end" ? { ...item, end: Infinity } : item;  // an end turns a point into a segment
  const bounds = moveBoundary(extendedItem, boundary, getTime());
  if (bounds) editItem(item, bounds);
  else showMessage("An event's end must be after its start. Move the other boundary first.");
}

function focusLabelInput() {
  video?.pause();
  document.querySelector("#classes input").focus();
}

function addEvent(label = items.findLast((item) => item.type === "added" && !isRemoved(item))?.label ?? getClassNames()[0]) {
  if (!label) {
    showMessage("Type a class name, and press Enter.");
    return focusLabelInput();
  }
  const start = Math.max(0, Math.min(getTime(), data.seconds - MIN_EVENT_SECONDS));
  const end = Math.min(start + NEW_EVENT_SECONDS, data.seconds);
  selectedId = items.length;
  isSelectionNew = true;
  stopTime = Infinity;
  applyEdit({ id: selectedId, type: "added", label, start, end, status: "accepted" });
  showMessage("Event added. Press E to set its end.");
}

function undoEdit() {
  const lastEdit = reviewState.edits.pop();
  replayEdits();
  saveState();
  showMessage("");
  if (items[lastEdit?.id]) return selectItem(lastEdit.id, false);
  if (!items[selectedId]) setSelection(null);
  renderPage();
}

function downloadCsv() {
  const isEmpty = !items.some(getDecision) && !computeAnnotatedRanges().length;
  if (isEmpty && !reviewState.revision) return showMessage("There are no decisions or annotated ranges to save.");
  const timestamp = new Date().toISOString();
  const link = document.createElement("a");
  reviewState.revision++;
  link.download = `${data.video.replace(/\.\w+$/, "")}.review-${timestamp.replace(/\W|\d{3}Z/g, "")}.csv`;
  link.href = URL.createObjectURL(new Blob([formatCsv(timestamp)], { type: "text/csv" }));
  link.click();
  markSaved();
  renderPage();
  showMessage(`Saved ${link.download} to your download directory.`);
}
