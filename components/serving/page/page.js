// A client of /v1/videos. The server holds every job, so this keeps only the form's text. All text goes in as text.
const CLIPS_A_PAGE = 12;
const SCHEDULE = ["num_inference_steps", "flow_shift", "audio_flow_shift"];
const TEXT_FIELDS = ["prompt", "size", "seconds", "seed", ...SCHEDULE];

const one = (selector, within = document) => within.querySelector(selector);
const form = one("#order");
const frames = [...form.querySelectorAll(".frame")];
const pictures = new Map(); // by field, as data: URLs
let defaults, timer, continuing; // the last is the id of the clip that the form continues
let clipsWanted = CLIPS_A_PAGE;
let refreshes = 0;

async function call(path, method = "GET", body = undefined) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.apiKey) headers.Authorization = `Bearer ${sessionStorage.apiKey}`;
  const reply = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer.");
  });
  // A seed has 64 bits, and a number here only 53.
  const exact = (key, value, context) => (key === "seed" ? (context?.source ?? String(value)) : value);
  const content = JSON.parse(await reply.text(), exact);
  if (content.error && !reply.ok) throw Object.assign(new Error(content.error.message), content.error);
  return content;
}

const contentOf = (video, variant) => `/v1/videos/${video.id}/content?variant=${variant}`;
const isUnfinished = (video) => ["queued", "in_progress"].includes(video.status);

// Runs what the user asked for, and shows a refusal in the server's words.
async function attempt(action) {
  one("#error").textContent = "";
  one("[aria-invalid]")?.removeAttribute("aria-invalid");
  try {
    await action();
  } catch (error) {
    one("#error").textContent = error.message;
    one("#error").scrollIntoView({ block: "nearest" });
    if (TEXT_FIELDS.includes(error.param)) form.elements[error.param].setAttribute("aria-invalid", "true");
  }
}

// The form

function showDefaults() {
  const shown = { ...defaults, ...(pictures.size && { size: "auto" }), ...(continuing && { seconds: "auto" }) };
  for (const name of ["size", "seconds", ...SCHEDULE]) form.elements[name].placeholder = shown[name] ?? "";
}

function saveDraft() {
  const texts = Object.fromEntries(TEXT_FIELDS.map((name) => [name, form.elements[name].value]));
  localStorage.draft = JSON.stringify({ ...texts, continuing });
}

function fill(values) {
  for (const name of TEXT_FIELDS) form.elements[name].value = values[name] ?? "";
  one("#schedule").open = SCHEDULE.some((name) => values[name]);
  setContinuing(values.continuing);
}

// A continuation has the size and the first frame of its clip.
function setContinuing(id) {
  continuing = id;
  one("#continuing").hidden = !id;
  frames[0].hidden = form.elements.size.parentElement.hidden = Boolean(id);
  if (id) one("#continuing img").src = contentOf({ id }, "thumbnail");
  showDefaults();
  saveDraft();
}

one("#continuing button").onclick = () => {
  setContinuing(null);
  form.elements.prompt.focus();
};

async function setPicture(frame, file) {
  const url = file && await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  if (url) pictures.set(frame.dataset.field, url);
  else pictures.delete(frame.dataset.field);
  if (url) one("img", frame).src = url;
  one("img", frame).hidden = one("button", frame).hidden = !url;
  one("small", frame).textContent = url ? (file.name ?? "") : "Drop or choose";
  one("input", frame).value = "";
  showDefaults();
}

for (const frame of frames) {
  const take = (files) => files[0] && attempt(() => setPicture(frame, files[0]));
  one("input", frame).onchange = (event) => take(event.target.files);
  one("img", frame).onerror = (event) => (event.target.hidden = true); // the server reads more formats than a browser
  one("button", frame).onclick = () => setPicture(frame, null).then(() => one("input", frame).focus());
  frame.ondragover = frame.ondragleave = frame.ondrop = (event) => {
    event.preventDefault();
    frame.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer.files);
  };
  setPicture(frame, null);
}

form.oninput = saveDraft;
form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
};
form.onsubmit = async (event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  const typed = TEXT_FIELDS.map((name) => [name, form.elements[name].value.trim()]).filter(([, value]) => value);
  const seed = crypto.getRandomValues(new Uint32Array(1))[0];
  const order = { seed, ...Object.fromEntries([...typed, ...pictures]), prompt: form.elements.prompt.value };
  if (continuing) Object.assign(order, { video: { id: continuing }, size: undefined, input_reference: undefined });
  form.ariaBusy = "true";
  // As JSON, since a form would change the prompt's line ends.
  await attempt(() => call(continuing ? "/v1/videos/extensions" : "/v1/videos", "POST", order));
  form.ariaBusy = null;
  refresh();
};

// The queue and the gallery

async function remove(video) {
  await call(`/v1/videos/${video.id}`, "DELETE");
  one("#gallery h2").focus({ preventScroll: true }); // the focused button is about to go
  await refresh();
}

const actions = {
  cancel: remove,
  remove: (video) => confirm("Delete this clip and its folder from the server?") && remove(video),
  async continue(video) {
    await actions.reuse({ ...video, pictures: [], seed: "", added_seconds: "", remixed_from_video_id: video.id });
  },
  async reuse(video) {
    const usual = SCHEDULE.filter((name) => video[name] === defaults[name]).map((name) => [name, ""]);
    const seconds = video.added_seconds ?? video.seconds;
    fill({ ...video, ...Object.fromEntries(usual), seconds, continuing: video.remixed_from_video_id });
    form.elements.prompt.focus();
    for (const frame of frames) {
      const reply = video.pictures.includes(frame.dataset.variant) && await fetch(contentOf(video, frame.dataset.variant));
      await setPicture(frame, reply.ok ? await reply.blob() : null);
      if (reply && !reply.ok) throw new Error((await reply.json()).error.message);
    }
    if (video.references.length) throw new Error("That clip also had references, which only the API can send.");
  },
};

function newCard(template, video) {
  const card = one(template).content.firstElementChild.cloneNode(true);
  card.dataset.id = video.id;
  one(".prompt", card).textContent = video.prompt;
  const facts = [video.size, `${video.seconds} s`, `${video.num_inference_steps} steps`, `seed ${video.seed}`];
  one(".facts", card).textContent = facts.join(" · ");
  for (const button of card.querySelectorAll("[data-action]")) {
    button.onclick = () => attempt(() => actions[button.dataset.action](video));
  }
  return card;
}

function waitingCard(video, card = newCard("#waiting", video)) {
  const image = one("img", card);
  one("progress", card).value = video.progress;
  one(".status", card).textContent = video.status === "queued" ? "queued" : `${video.progress}%`;
  const preview = `${contentOf(video, "preview")}&number=${video.previews}`;
  if (video.previews && image.complete && image.getAttribute("src") !== preview) {
    image.onload = () => (image.hidden = false);
    image.src = preview;
  }
  return card;
}

function finishedCard(video, card) {
  if (card) return card;
  card = newCard("#finished", video);
  const player = one("video", card);
  one(".notes", card).textContent = video.notes.join(" ");
  if (video.error) {
    Object.assign(one(".message", card), { textContent: video.error.message, hidden: false });
    for (const part of card.querySelectorAll("video, a, [data-action=continue]")) part.remove();
    return card;
  }
  player.poster = contentOf(video, "thumbnail");
  player.src = one("a", card).href = contentOf(video, "video");
  player.onplay = () => document.querySelectorAll("video").forEach((other) => other !== player && other.pause());
  return card;
}

// Cards that stay are not moved, so a clip plays on and the focus stays where it is.
function show(list, videos, cardFor) {
  const cards = new Map([...list.children].map((card) => [card.dataset.id, card]));
  for (const [id, card] of cards) if (!videos.some((video) => video.id === id)) card.remove();
  videos.forEach((video, place) => {
    const card = cardFor(video, cards.get(video.id));
    if (list.children[place] !== card) list.insertBefore(card, list.children[place] ?? null);
  });
}

async function newest() {
  const videos = [];
  for (let page = { has_more: true }; page.has_more && videos.filter((v) => !isUnfinished(v)).length <= clipsWanted;) {
    page = await call(`/v1/videos?limit=${2 * CLIPS_A_PAGE}${page.last_id ? `&after=${page.last_id}` : ""}`);
    videos.push(...page.data);
  }
  return videos;
}

function setState(text, kind) {
  if (one("#state").textContent !== text) Object.assign(one("#state"), { textContent: text, className: `tag ${kind}` });
}

async function connect() {
  const [model] = (await call("/v1/models")).data;
  defaults = model.defaults;
  one("#model").textContent = model.id;
  showDefaults();
  one("#unlock").hidden = true;
  one("main").hidden = false;
}

async function refresh() {
  const turn = ++refreshes;
  let wait = 2000;
  clearTimeout(timer);
  try {
    const wasReady = one("#state").textContent === "ready"; // otherwise it may be a new server, with another model
    if (!wasReady) await connect();
    const [isReady, videos] = [wasReady || (await call("/health")).status === "ok", await newest()];
    if (turn !== refreshes) return;
    const finished = videos.filter((video) => !isUnfinished(video));
    show(one("#queue .items"), videos.filter(isUnfinished).reverse(), waitingCard);
    show(one("#gallery .items"), finished.slice(0, clipsWanted), finishedCard);
    one("#older").hidden = finished.length <= clipsWanted;
    setState(...(isReady ? ["ready", "ok"] : ["loading the model", "caution"]));
    if (videos.some(isUnfinished)) wait = 400;
  } catch (error) {
    if (turn !== refreshes) return;
    if (error.code === "invalid_api_key") return askForKey(error);
    setState(error.message, "failed");
  }
  timer = setTimeout(refresh, wait);
}

function askForKey(error) {
  setState("locked", "caution");
  one("#unlock p").textContent = sessionStorage.apiKey ? error.message : "";
  one("main").hidden = true;
  one("#unlock").hidden = false;
  one("#unlock input").focus();
}

one("#unlock form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.apiKey = one("#unlock input").value.replace(/[^ -~]/g, "?").trim(); // a header takes only ASCII
  refresh();
};
one("#older").onclick = () => {
  clipsWanted += CLIPS_A_PAGE;
  refresh();
};

fill(JSON.parse(localStorage.draft ?? "{}"));
refresh();
