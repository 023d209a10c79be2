// Video playback, and the record of played intervals.
const video = document.querySelector("video");
const MAX_DURATION_ERROR_SECONDS = 2;
let stopTime = Infinity;
let lastPlaybackTime = null;
let seekTime = 0;

const getTime = () => video?.readyState ? video.currentTime : seekTime;
const playVideo = () => video?.play().catch(() => {});  // a pause or a seek rejects the promise

function seek(time) {
  seekTime = Math.max(0, Math.min(time, data.seconds ?? Infinity));
  stopTime = Infinity;
  lastPlaybackTime = null;
  if (video) video.currentTime = seekTime;
  if (!isTimeline) return;
  revealPlayhead();
  renderTimelines();
}

function stepFrames(frameCount) {
  video?.pause();
  const frameIndex = Math.floor(getTime() * data.fps + 1e-3) + frameCount;
  seek(frameIndex / data.fps + 1e-4);  // just after the frame's timestamp, which may be rounded
}

function togglePlayback() {
  stopTime = Infinity;
  if (video?.paused) playVideo();
  else video?.pause();
}

// Records the interval played since the last update. Pauses at `stopTime` and at a suggestion's end.
function handleTimeUpdate() {
  const time = getTime();
  const hasPlayed = lastPlaybackTime !== null && time > lastPlaybackTime && !video.seeking && !document.hidden;
  const hasLeftSuggestion = hasPlayed && data.suggested.some(([, end]) => lastPlaybackTime < end && end <= time);
  if (hasPlayed) {
    reviewState.playedIntervals = mergeIntervals([...reviewState.playedIntervals, [lastPlaybackTime, Math.min(time, data.seconds)]]);
    saveState();
    renderProgress();
    revealPlayhead();
  }
  lastPlaybackTime = video.paused || video.seeking ? null : time;
  if (time >= stopTime || hasLeftSuggestion) {
    stopTime = Infinity;
    video.pause();
  }
  renderTimelines();
}

function showVideoWarning(text) {
  const warning = document.querySelector("#video-warning");
  warning.textContent = text;
  warning.hidden = !text;
}

function loadSelectedFile(input) {
  const [file] = input.files;
  if (!file) return;
  const warning = `${file.name} is not the file that this page was written for. The review still applies to ${data.video}.`;
  showVideoWarning(file.size === data.byteCount ? "" : warning);
  video.src = URL.createObjectURL(file);
  input.blur();
}

function handleLoadedMetadata() {
  video.currentTime = seekTime;
  const hasOtherDuration = Number.isFinite(video.duration) && Math.abs(video.duration - data.seconds) > MAX_DURATION_ERROR_SECONDS;
  const warning = document.querySelector("#video-warning");
  if (hasOtherDuration && warning.hidden) {
    showVideoWarning(`This video lasts ${formatTime(video.duration)}, but ${data.video} lasted ${formatTime(data.seconds)}.`);
  }
  document.querySelector("#file-picker").hidden = warning.hidden;
}

// Seeking is reliable in a blob URL, but not in a long data URL.
function createPreviewUrl(encodedVideo) {
  const binaryString = atob(encodedVideo);
  const bytes = new Uint8Array(binaryString.length);
  for (let i = 0; i < binaryString.length; i++) bytes[i] = binaryString.charCodeAt(i);
  return URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
}

function initializeVideo() {
  const filePicker = document.querySelector("#file-picker");
  filePicker.querySelector("input").onchange = (event) => loadSelectedFile(event.target);
  video.onerror = () => { filePicker.hidden = false; };
  video.onloadedmetadata = handleLoadedMetadata;
  video.src = data.videoUrl ?? createPreviewUrl(document.querySelector("#preview").textContent);
  if (!isTimeline) return;
  video.onseeking = () => { lastPlaybackTime = null; };
  video.onplaying = video.onseeked = () => { lastPlaybackTime = video.paused ? null : getTime(); };
  video.ontimeupdate = handleTimeUpdate;
}
