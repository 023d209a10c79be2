// Canvas rendering of the overview timeline and of the zoomable detail timeline.
const CLASS_COLORS = ["#0072b2", "#b87800", "#b8508a", "#d55e00", "#2a8fc4", "#666666", "#8b6bb8"];
const CURVE_STYLES = {
  attention: { color: "#222", label: "actionness" },
  uncertainty: { color: "#d55e00", label: "uncertainty" },
};
const MAX_LANE_COUNT = 6;
const RANGE_STRIP_HEIGHT = 6;
const AXIS_HEIGHT = 14;
const POINT_WIDTH = 5;

function formatTime(seconds, digitCount = 1) {
  const roundedSeconds = Number(seconds.toFixed(digitCount));
  const hours = Math.floor(roundedSeconds / 3600);
  const minutes = Math.floor(roundedSeconds / 60) % 60;
  const prefix = hours ? `${hours}:${String(minutes).padStart(2, "0")}` : minutes;
  return `${prefix}:${(roundedSeconds % 60).toFixed(digitCount).padStart(digitCount + 3, "0")}`;
}

class TimelineView {
  constructor(canvas, isDetail) {
    this.canvas = canvas;
    this.isDetail = isDetail;
    this.range = [0, data.seconds];
    this.bars = [];  // the drawn events, as { item, left, top, width, height }
  }

  toPixel(time) {
    return this.canvas.clientWidth * (time - this.range[0]) / (this.range[1] - this.range[0]);
  }

  toTime(x) {
    const time = this.range[0] + (this.range[1] - this.range[0]) * x / this.canvas.clientWidth;
    return Math.max(0, Math.min(time, data.seconds));
  }

  // Sets `bars` and `bottom`. Annotations are above predictions, and each class has a lane in both.
  layOutBars(events) {
    const laneHeight = this.isDetail ? 20 : 6;
    const groups = {
      Annotations: events.filter((item) => item.type !== "prediction"),
      Predictions: events.filter((item) => item.type === "prediction"),
    };
    this.bars = [];
    this.headings = [];
    let top = RANGE_STRIP_HEIGHT;
    for (const [heading, groupItems] of Object.entries(groups).filter(([, { length }]) => length)) {
      const labels = [...new Set(groupItems.map((item) => item.label))].sort();
      if (this.isDetail) this.headings.push([heading, 3, top + 11]);
      top += this.isDetail ? 14 : 1;
      for (const item of groupItems.filter(({ start, end }) => end >= this.range[0] && start <= this.range[1])) {
        const isPoint = item.start === item.end;
        const left = this.toPixel(item.start) - (isPoint ? POINT_WIDTH / 2 : 0);
        const width = isPoint ? POINT_WIDTH : Math.max(1.5, this.toPixel(item.end) - left);
        const laneIndex = labels.indexOf(item.label) % MAX_LANE_COUNT;
        this.bars.push({ item, left, width, top: top + laneIndex * laneHeight, height: laneHeight - 1 });
      }
      top += Math.min(labels.length, MAX_LANE_COUNT) * laneHeight;
    }
    this.bottom = this.isDetail ? Math.max(top + 10, 40) : top + 26;
  }

  drawInterval(context, color, [start, end], height) {
    context.fillStyle = color;
    context.fillRect(this.toPixel(start), 0, Math.max(1.5, this.toPixel(end) - this.toPixel(start)), height);
  }

  drawBar(context, { item, left, top, width, height }, classNames) {
    context.globalAlpha = isRemoved(item) ? 0.12 : isPending(item) ? 0.45 : 1;
    context.fillStyle = CLASS_COLORS[Math.max(0, classNames.indexOf(item.label)) % CLASS_COLORS.length];
    context.fillRect(left, top, width, height);
    context.globalAlpha = 1;
    const textLeft = Math.max(0, left) + 6;
    const textWidth = left + width - textLeft - 6;
    context.fillStyle = isRemoved(item) || isPending(item) ? "#222" : "#fff";
    if (this.isDetail && textWidth > 12) context.fillText(item.label, textLeft, top + 14, textWidth);
  }

  drawSelection(context, { left, top, width, height }) {
    context.fillStyle = context.strokeStyle = "#000";
    context.strokeRect(left, top, width, height);
    if (!this.isDetail || width <= POINT_WIDTH) return;
    for (const x of [left, left + width]) context.fillRect(x - 2, top, 4, height);
  }

  drawCurves(context) {
    Object.entries(data.curves).forEach(([name, values], curveIndex) => {
      context.strokeStyle = context.fillStyle = CURVE_STYLES[name].color;
      context.lineWidth = 0.7;
      context.beginPath();
      values.forEach((value, i) => context.lineTo(this.toPixel(data.times[i]), this.bottom - 1 - 23 * value));
      context.stroke();
      context.textAlign = curveIndex ? "left" : "right";
      context.fillText(CURVE_STYLES[name].label, this.canvas.clientWidth / 2 + (curveIndex ? 5 : -5), this.bottom + 12);
    });
  }

  drawLabels(context) {
    context.fillStyle = "#555";
    context.textAlign = "left";
    for (const heading of this.headings) context.fillText(...heading);
    context.fillText(formatTime(this.range[0]), 0, this.bottom + 12);
    context.textAlign = "right";
    context.fillText(formatTime(this.range[1]), this.canvas.clientWidth, this.bottom + 12);
  }

  draw({ visibleItems, annotatedRanges, selectedId, time, detailRange }) {
    this.layOutBars(visibleItems.filter((item) => item.type !== "suggestion"));
    const height = this.bottom + AXIS_HEIGHT;
    this.canvas.style.height = `${height}px`;
    this.canvas.width = this.canvas.clientWidth * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    const context = this.canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui";
    this.drawInterval(context, "#f2f2f2", this.range, this.bottom);
    for (const { start, end } of visibleItems.filter((item) => item.type === "suggestion")) {
      this.drawInterval(context, "#fbeeb8", [start, end], this.bottom);
    }
    if (!this.isDetail) this.drawInterval(context, "#0072b21c", detailRange, this.bottom);
    for (const range of data.annotatedRanges) this.drawInterval(context, "#999", range, 4);
    for (const range of annotatedRanges) this.drawInterval(context, "#009e73", range, 4);
    const classNames = getClassNames();
    for (const bar of this.bars) this.drawBar(context, bar, classNames);
    const selectedBar = this.bars.find((bar) => bar.item.id === selectedId);
    if (selectedBar) this.drawSelection(context, selectedBar);
    if (!this.isDetail) this.drawCurves(context);
    this.drawLabels(context);
    context.fillStyle = "#c00";
    context.fillRect(this.toPixel(time) - 1, 0, 2, this.bottom);
  }
}
