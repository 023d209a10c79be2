// Selecting, dragging and zooming on the timelines.
const HANDLE_PIXELS = 7;
const MIN_DRAG_PIXELS = 3;
const DEFAULT_DETAIL_SECONDS = 20;
const MIN_DETAIL_SECONDS = 0.5;
const overview = isTimeline ? new TimelineView(document.querySelector("#timeline"), false) : null;
const detailView = isTimeline ? new TimelineView(document.querySelector("#detail"), true) : null;
let zoomSeconds = null;  // the duration of the detail timeline, once the user has zoomed
let drag = null;  // { id, boundary, startX, bounds }

// Shows `duration` seconds, with `time` at `fraction` of the detail timeline's width.
function setDetailRange(time, fraction, duration) {
  const clampedDuration = Math.min(data.seconds, Math.max(MIN_DETAIL_SECONDS, duration));
  const start = Math.max(0, Math.min(time - fraction * clampedDuration, data.seconds - clampedDuration));
  detailView.range = [start, start + clampedDuration];
}

function centerDetailView(item) {
  const itemSeconds = item ? item.end - item.start : 0;
  setDetailRange(getTime(), 0.25, zoomSeconds ?? Math.max(DEFAULT_DETAIL_SECONDS, 2 * itemSeconds));
}

function revealPlayhead() {
  const [start, end] = detailView.range;
  if (!drag && (getTime() < start || getTime() > end)) setDetailRange(getTime(), 0.25, end - start);
}

function zoomDetailView(factor, time = getTime()) {
  const [start, end] = detailView.range;
  setDetailRange(time, (time - start) / (end - start), factor * (end - start));
  zoomSeconds = detailView.range[1] - detailView.range[0];
  renderTimelines();
}

function renderTimelines() {
  const visibleItems = items
    .filter((item) => item.type !== "added" || !isRemoved(item))
    .map((item) => item.id === drag?.id ? { ...item, ...drag.bounds } : item);
  const scene = { visibleItems, annotatedRanges: computeAnnotatedRanges(), selectedId, time: getTime(), detailRange: detailView.range };
  overview.draw(scene);
  detailView.draw(scene);
  document.querySelector("#time").textContent = formatTime(getTime(), 2);
  renderClassButtons();  // their action depends on the playhead
}

// Returns the bar under the pointer as { item, boundary }. `boundary` is set near a draggable end.
function findTarget(view, { offsetX: x, offsetY: y }) {
  const margin = view.isDetail ? HANDLE_PIXELS : 2;
  const targets = view.bars
    .filter(({ left, top, width, height }) => y >= top && y <= top + height + 1 && x >= left - margin && x <= left + width + margin)
    .sort((a, b) => a.width - b.width)
    .map(({ item, left, width }) => {
      const boundary = x < left + width / 2 ? "start" : "end";
      const isNearBoundary = Math.abs(x - view.toPixel(item[boundary])) <= margin;
      const isDraggable = view.isDetail && isNearBoundary && !isRemoved(item);
      return { item, boundary: isDraggable ? boundary : null, isInside: x >= left && x <= left + width };
    });
  return targets.find(({ item, boundary }) => boundary && item.id === selectedId) ?? targets.find(({ isInside }) => isInside) ?? targets[0];
}

function handlePointerDown(view, event) {
  if (event.button) return;
  const target = findTarget(view, event);
  if (target) setSelection(target.item.id);
  if (target?.boundary) {
    drag = { id: target.item.id, boundary: target.boundary, startX: event.offsetX, bounds: null };
    view.canvas.setPointerCapture(event.pointerId);
    video?.pause();
  }
  seek(view.toTime(event.offsetX));
  renderPage();
}

function handlePointerMove(view, event) {
  if (!drag) {
    view.canvas.style.cursor = findTarget(view, event)?.boundary ? "ew-resize" : "";
    return;
  }
  if (!drag.bounds && Math.abs(event.offsetX - drag.startX) < MIN_DRAG_PIXELS) return;
  const time = view.toTime(event.offsetX);
  drag.bounds = moveBoundary(items[drag.id], drag.boundary, time) ?? drag.bounds;
  seek(time);
}

function finishDrag(shouldApply) {
  const finishedDrag = drag;
  drag = null;
  if (shouldApply && finishedDrag?.bounds) editItem(items[finishedDrag.id], finishedDrag.bounds);
  else renderTimelines();
}

function initializeTimelines() {
  for (const view of [overview, detailView]) {
    view.canvas.onpointerdown = (event) => handlePointerDown(view, event);
    view.canvas.onpointermove = (event) => handlePointerMove(view, event);
    view.canvas.onpointerup = () => finishDrag(true);
    view.canvas.onpointercancel = () => finishDrag(false);
  }
  detailView.canvas.addEventListener("wheel", (event) => {
    if (!event.deltaY) return;
    event.preventDefault();
    zoomDetailView(event.deltaY > 0 ? 1.25 : 0.8, detailView.toTime(event.offsetX));
  }, { passive: false });
  centerDetailView();
}
