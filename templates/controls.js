// The keyboard and button handlers, and the page's initialization.
const labelInput = findElement("#classes input");
const STEP_SECONDS = 0.2;
const LONG_STEP_SECONDS = 5;
// Holding any other key must not decide items that were not seen.
const REPEATABLE_KEYS = ["arrowleft", "arrowright", ",", ".", "+", "=", "-"];

const buttonHandlers = {
  acceptItem,
  rejectItem,
  deleteItem,
  undoEdit,
  downloadCsv,
  selectPrevious: () => moveSelection(-1),
  selectNext: () => moveSelection(1),
  setStart: () => setBoundary("start"),
  setEnd: () => setBoundary("end"),
  addEvent: () => addEvent(),
  stepBackward: () => stepFrames(-1),
  stepForward: () => stepFrames(1),
  zoomIn: () => zoomDetailView(0.5),
  zoomOut: () => zoomDetailView(2),
  toggleFullReview: () => applyEdit({ isFullyReviewed: !isFullyReviewed }),
  toggleSortOrder: () => { isSortedByTime = !isSortedByTime; renderPage(); },
};
const keyHandlers = {
  l: focusLabelInput,
  " ": togglePlayback,
  arrowleft: (event) => seek(getTime() - (event.shiftKey ? LONG_STEP_SECONDS : STEP_SECONDS)),
  arrowright: (event) => seek(getTime() + (event.shiftKey ? LONG_STEP_SECONDS : STEP_SECONDS)),
};
for (const button of document.querySelectorAll("[data-action]")) {
  const shortcut = button.getAttribute("aria-keyshortcuts").toLowerCase();
  button.onclick = keyHandlers[shortcut] = buttonHandlers[button.dataset.action];
}
if (isTimeline) {
  keyHandlers["="] = buttonHandlers.zoomIn;
  keyHandlers.delete = deleteItem;
  keyHandlers.escape = () => { setSelection(null); renderPage(); };
}

function handleKeyDown(event) {
  const key = event.key.toLowerCase();
  const className = /^[1-9]$/.test(key) && getClassNames()[key - 1];
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const isHandledByControl = event.target.matches("input") || (key === " " && event.target.matches("button:focus-visible"));
  const handler = hasModifier ? { s: downloadCsv, z: undoEdit }[key] : className ? () => assignLabel(className) : keyHandlers[key];
  if (key === "enter" && event.repeat) event.preventDefault();  // would click the focused button again
  if (!handler || isHandledByControl) return;
  event.preventDefault();
  event.stopPropagation();
  if (!drag && (!event.repeat || REPEATABLE_KEYS.includes(key))) handler(event);
}

function handleLabelKeyDown(event) {
  if (event.isComposing || (event.key !== "Enter" && event.key !== "Escape")) return;
  const inputText = labelInput.value.trim().replace(/\s+/g, " ");
  const label = getClassNames().find((name) => name.toLowerCase() === inputText.toLowerCase()) ?? inputText;
  if (event.key === "Enter" && /^\[(watched|unwatched|ambiguous)\]$/i.test(label)) return showMessage(`The class name ${label} is reserved.`);
  labelInput.value = "";
  labelInput.blur();
  if (event.key === "Enter" && label) assignLabel(label);
}

// Listen in the capture phase, so that the video element's built-in shortcuts do not also fire.
addEventListener("keydown", handleKeyDown, true);
labelInput.onkeydown = handleLabelKeyDown;
addEventListener("click", (event) => { if (event.detail) event.target.closest("button")?.blur(); });
addEventListener("storage", (event) => { if (event.key === storageKey) { loadState(); renderPage(); } });
addEventListener("resize", renderPage);
addEventListener("beforeunload", (event) => { if (!isStorageAvailable && hasUnsavedWork()) event.preventDefault(); });

loadState();
connectToIndex(renderClassButtons);
if (video) initializeVideo();
if (isTimeline) initializeTimelines();
selectItem((getSortedItems().find(isPending) ?? items.find(needsDecision))?.id, false);
