// Local storage, and the progress and classes that the pages of one index share.
let isStorageAvailable = true;

function readStorage(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    isStorageAvailable = false;
    return null;
  }
}

function writeStorage(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    isStorageAvailable = false;
  }
}

// Stores those of `summaries` (by page key) that are newer than the stored ones. Returns all of them.
function mergeSummaries(collectionKey, summaries = {}) {
  const key = `twoview collection ${collectionKey}`;
  const mergedSummaries = readStorage(key) ?? {};
  const newEntries = Object.entries(summaries).filter(([pageKey, summary]) => summary.updatedAt > (mergedSummaries[pageKey]?.updatedAt ?? 0));
  Object.assign(mergedSummaries, Object.fromEntries(newEntries));
  if (newEntries.length) writeStorage(key, mergedSummaries);
  return mergedSummaries;
}
