// The page's text, table and class buttons.
const MAX_ROW_COUNT = 40;
const TYPE_NAMES = { suggestion: "Suggested interval", prediction: "Prediction", annotation: "Existing annotation", added: "New annotation" };

const findElement = (selector) => document.querySelector(selector);
const showMessage = (text) => { findElement("#message").textContent = text; };
const createElement = (tag, text) => Object.assign(document.createElement(tag), { textContent: text });
const formatConfidence = (item) => "score" in item ? `${Math.round(100 * item.score)}%` : "";
const formatStatus = (item) => isPending(item) ? "pending" : getDecision(item) || item.status;

// Mirrors `EventIndex.find_covering`: the two share half of the shorter one.
function isCovering(annotation, prediction) {
  const intersection = Math.min(annotation.end, prediction.end) - Math.max(annotation.start, prediction.start);
  const minDuration = Math.min(annotation.end - annotation.start, prediction.end - prediction.start);
  return annotation.label === prediction.label && intersection >= minDuration / 2;
}

function describeItem(item) {
  if (!item) return "Nothing is selected. Play the video, and add any missed events.";
  const timeRange = !isTimeline ? "" : item.end > item.start ? `${formatTime(item.start)} to ${formatTime(item.end)}` : `at ${formatTime(item.start)}`;
  const confidence = "score" in item ? `${formatConfidence(item)} confidence` : "";
  const details = [item.label, timeRange, confidence, formatStatus(item)].filter(Boolean).join(", ");
  return `${TYPE_NAMES[item.type]}: ${details}`;
}

function getHint(item) {
  if (item?.type === "suggestion") return "Add its events, then accept it.";
  const annotations = items.filter((other) => !needsDecision(other) && !isRemoved(other));
  const isCovered = item?.type === "prediction" && annotations.some((annotation) => isCovering(annotation, item));
  return isCovered ? "An annotation covers this prediction, and is kept whatever you decide. To change it, select it." : "";
}

function createTableRow(item) {
  const row = Object.assign(createElement("tr"), { className: isRemoved(item) ? "removed" : "" });
  const source = formatConfidence(item) || (item.type === "suggestion" ? "" : "annotation");
  const cellTexts = [item.label ?? "(suggested interval)", "", item.end > item.start ? formatTime(item.end) : "", source, formatStatus(item)];
  row.append(...cellTexts.map((text) => createElement("td", text)));
  row.cells[1].append(Object.assign(createElement("button", formatTime(item.start)), { tabIndex: -1 }));
  row.onclick = () => selectItem(item.id);
  if (item.id === selectedId) row.setAttribute("aria-current", "true");
  return row;
}

function renderTable() {
  const sortedItems = getSortedItems();
  const tableBody = findElement("#rows");
  const firstIndex = Math.max(0, Math.min(sortedItems.indexOf(items[selectedId]) - 3, sortedItems.length - MAX_ROW_COUNT));
  tableBody.replaceChildren(...sortedItems.slice(firstIndex, firstIndex + MAX_ROW_COUNT).map(createTableRow));
  if (sortedItems.length > MAX_ROW_COUNT) {
    tableBody.insertRow().insertCell().textContent = `${firstIndex + 1} to ${firstIndex + MAX_ROW_COUNT} of ${sortedItems.length}`;
  }
}

function renderClassButtons() {
  const classNames = getClassNames();
  const container = findElement("#class-buttons");
  if (container.dataset.names !== JSON.stringify(classNames)) {
    container.dataset.names = JSON.stringify(classNames);
    findElement("#names").replaceChildren(...classNames.map((name) => new Option(name)));
    container.replaceChildren(...classNames.slice(0, 9).map((name, i) => {
      const button = Object.assign(createElement("button", name), { onclick: () => assignLabel(name) });
      button.append(createElement("kbd", i + 1));
      return button;
    }));
  }
  const selectedLabel = shouldAddEvent() ? null : items[selectedId].label;
  [...container.children].forEach((button, i) => { button.ariaPressed = classNames[i] === selectedLabel; });
  findElement("#class-action").textContent = selectedLabel === null ? "Add an event:" : "Set the class:";
}

function renderProgress() {
  const reviewItems = items.filter(needsDecision);
  const reviewedCount = reviewItems.filter((item) => item.status).length;
  findElement("#progress").textContent = `${reviewedCount} of ${reviewItems.length} reviewed${hasUnsavedWork() ? "; unsaved" : ""}`;
  publishSummary();
}

function renderPage() {
  findElement("#current").textContent = describeItem(items[selectedId]);
  findElement("#hint").textContent = getHint(items[selectedId]);
  renderProgress();
  renderClassButtons();
  if (!isStorageAvailable) showMessage("Local storage is unavailable. Save the CSV file before you reload or close the page.");
  if (!isTimeline) return;
  findElement("[data-action=toggleFullReview]").ariaPressed = isFullyReviewed;
  findElement("[data-action=toggleSortOrder]").ariaPressed = isSortedByTime;
  renderTable();
  renderTimelines();
}
