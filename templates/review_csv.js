// The CSV file of a review, which `twoview.data.review_files` reads.
const EMPTY_EVENT = ["", "", ""];

function formatEvent(item, formatSeconds) {
  if (!isTimeline) return [item.label, "", ""];
  return [item.label, formatSeconds(item.start), item.end > item.start ? formatSeconds(item.end) : ""];
}

const formatMilliseconds = (seconds) => seconds.toFixed(3);

function createDecisionRow(item) {
  const decision = getDecision(item);
  const result = isRemoved(item) ? EMPTY_EVENT : formatEvent(item, formatMilliseconds);
  const hasOriginal = ["adjusted", "rejected", "edited", "deleted"].includes(decision);
  // The exact times of the original identify an existing annotation.
  const original = hasOriginal ? formatEvent(initialItems[item.id], String) : EMPTY_EVENT;
  return [...result, decision, ...original];
}

// Returns rows of [label, start, end, decision, original label, original start, original end].
function createCsvRows() {
  return [
    ...items.filter(getDecision).map(createDecisionRow),
    ...computeAnnotatedRanges().map((range) => ["[watched]", ...range.map(formatMilliseconds), "reviewed", ...EMPTY_EVENT]),
    ...data.shownSources.map((source) => [...EMPTY_EVENT, "shown", source, "", ""]),
    [...EMPTY_EVENT, "saved", ...EMPTY_EVENT],
  ];
}

function formatCsv(timestamp) {
  // A leading apostrophe prevents a spreadsheet from evaluating the cell as a formula.
  const escapeCell = (text) => `"${text.replace(/^(?=[=+@-])/, "'").replaceAll('"', '""')}"`;
  const metadata = [data.digest, reviewState.session, String(reviewState.revision), timestamp];
  const lines = createCsvRows().map((row) => [data.video, ...row, ...metadata].map(escapeCell).join());
  return [`\ufeff${data.columns.join()}`, ...lines, ""].join("\r\n");
}
