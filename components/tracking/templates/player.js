// Plays the clips of one page together. Pages keep a large sweep within what a browser can decode at once.
const CLIPS_PER_PAGE = 12;
const MAX_DRIFT_SECONDS = 0.5 / 24;

const element = (id) => document.getElementById(id);
const clips = [...document.querySelectorAll(".cards article")].map((card) => ({
  card,
  video: card.querySelector("video"),
  source: card.querySelector("video").src,
  sound: card.querySelector("[name=sound]"),
  words: card.querySelector("h3").textContent.toLowerCase(),
}));
let shown = [];
let page = 0;
let syncTimer = null;

const videos = () => shown.map((clip) => clip.video).filter((video) => !video.error);
const duration = (video) => video.duration || 0;
const longest = () => videos().reduce((a, b) => (duration(b) > duration(a) ? b : a), videos()[0]);

function showPage(wanted) {
  pause();
  const terms = element("filter").value.toLowerCase().split(/\s+/);
  const matches = clips.filter((clip) => terms.every((term) => clip.words.includes(term)));
  const start = wanted * CLIPS_PER_PAGE;
  page = wanted;
  shown = matches.slice(start, start + CLIPS_PER_PAGE);
  for (const clip of clips) {
    clip.card.hidden = !shown.includes(clip);
    if (clip.card.hidden) {
      clip.video.removeAttribute("src");
      clip.video.load(); // gives up its decoder
    } else {
      clip.video.preload = "auto";
      if (!clip.video.src) clip.video.src = clip.source;
    }
  }
  if (shown.length && !shown.some((clip) => clip.sound.checked)) shown[0].sound.checked = true;
  routeSound();
  element("page").value = `${start + 1}–${start + shown.length} of ${matches.length}`;
  element("pager").hidden = matches.length <= CLIPS_PER_PAGE;
  element("previous").disabled = page === 0;
  element("next").disabled = start + CLIPS_PER_PAGE >= matches.length;
}

function routeSound() {
  for (const clip of clips) clip.video.muted = !clip.sound.checked;
}

function play() {
  const leader = longest();
  if (!leader) return;
  const time = leader.ended ? 0 : leader.currentTime;
  seek(time);
  for (const video of videos()) {
    // play() rejects when a pause overtakes it, and would restart a shorter clip that has ended.
    if (!(time >= video.duration)) video.play().catch(() => {});
  }
  syncTimer ??= setInterval(keepInStep, 100);
  element("play").textContent = "Pause all";
}

function pause() {
  clearInterval(syncTimer);
  syncTimer = null;
  for (const video of videos()) {
    video.pause();
    video.playbackRate = 1;
  }
  element("play").textContent = "Play all in sync";
}

function seek(time) {
  for (const video of videos()) video.currentTime = time;
}

function keepInStep() {
  const leader = longest();
  if (leader?.ended) return play();
  if (!leader || leader.paused) return pause();
  element("position").value = leader.currentTime / leader.duration || 0;
  for (const video of videos()) {
    // Changing speed closes a gap smoothly; a seek takes time, and so would open the next one.
    const lag = leader.currentTime - video.currentTime;
    video.playbackRate = Math.abs(lag) < MAX_DRIFT_SECONDS ? 1 : 1 + Math.max(-0.5, Math.min(2 * lag, 1));
  }
}

element("play").onclick = () => (syncTimer ? pause() : play());
element("position").oninput = (event) => {
  pause();
  if (longest()) seek(event.target.value * duration(longest()));
};
element("filter").oninput = () => showPage(0);
element("previous").onclick = () => showPage(page - 1);
element("next").onclick = () => showPage(page + 1);
for (const { card, video, sound } of clips) {
  sound.onchange = routeSound;
  // A paused clip's own controls would cover the picture that is being compared.
  video.controls = false;
  card.onpointerenter = () => (video.controls = true);
  card.onpointerleave = (event) => (video.controls = event.pointerType === "touch");
}
showPage(0);
