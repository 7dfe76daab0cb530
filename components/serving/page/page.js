// A client of /v1/videos. The server holds every job, so this keeps only the form. All text goes in as text.
const CLIPS_A_PAGE = 12;
const REPEAT_MS = 1500; // A second press within this time, with nothing changed, is a slip of the hand.
const SHIFT_MS = 700; // For this long after the queue has moved, a click may have been meant for another card.
const MOST_BYTES_TO_CHECK = 4 << 20; // The check as one types sends the files along, so it waits if they are large.

const one = (selector, within = document) => within.querySelector(selector);
const form = one("#order");
const boxOf = (field) => one(`[data-field="${field}"]`, form);
const fieldOf = (control) => control.closest("[data-field]").dataset.field;
const fieldsWith = (selector) => [...form.querySelectorAll(selector)].map(fieldOf);

function labelOf(field) {
  const box = boxOf(field);
  return box.dataset.label ?? (one("b", box) ?? one("label", box).firstChild).textContent.trim();
}

const SCHEDULE = fieldsWith("#schedule input");
const TEXT_FIELDS = fieldsWith("textarea[name], input[name]");
const FILE_FIELDS = fieldsWith("[data-field] [type=file]");
const LABELS = new Map([...TEXT_FIELDS, ...FILE_FIELDS, "video"].map((field) => [field, labelOf(field)]));
LABELS.set("keyframe_seconds", "Keyframe times");

// Each entry has a name, and either a File as `file` or the `fileId` of one that the server has.
const chosen = Object.fromEntries(FILE_FIELDS.map((field) => [field, []]));
let continuing = null; // like such an entry, or with a clip's `id`
let original = null; // the user's own words, while the box holds a rewritten prompt
let model, timer, checkTimer;
let clipsWanted = CLIPS_A_PAGE;
let refreshes = 0;
let edits = 0;
let lastPress = {};
let queueShiftedAt = -Infinity;

async function call(path, method = "GET", body = undefined) {
  const headers = sessionStorage.apiKey ? { Authorization: `Bearer ${sessionStorage.apiKey}` } : {};
  const reply = await fetch(path, { method, headers, body }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (!reply.headers.get("content-type")?.includes("json")) throw new Error("The server is busy. Try again.");
  // A seed has 64 bits, and a number here only 53.
  const exact = (key, value, context) => (key === "seed" ? (context?.source ?? String(value)) : value);
  const content = JSON.parse(await reply.text(), exact);
  if (content.error && !reply.ok) throw Object.assign(new Error(content.error.message), content.error);
  return content;
}

const contentOf = (video, variant) => `/v1/videos/${video.id}/content?variant=${variant}`;
const isUnfinished = (video) => ["queued", "in_progress"].includes(video.status);
const weightsOf = (clip) => (clip.adapter && clip.adapter !== "none" ? `${clip.model} with ${clip.adapter}` : clip.model);

// Messages

// Names fields as the page does. With `namesFiles`, a file of the form is called by its own name.
function inPageWords(message, namesFiles = false) {
  const fileName = (field, number = 1) => {
    const entry = field === "video" ? continuing : chosen[field]?.[number - 1];
    return namesFiles && entry?.file?.name;
  };
  const takesSeveral = (field) => fieldsWith("[multiple]").includes(field);
  const label = (word) => LABELS.get(word) ?? word;
  return message
    .replace(/^\w+(?= (is|has|holds|lasts|falls|changed)\b)/, (word) => (!takesSeveral(word) && fileName(word)) || word)
    .replace(/^\w+/, label)
    .replace(/\b(reference|keyframe)s_(\d+)\b/g, (_, kind, number) => fileName(`${kind}s`, number) || `${kind} ${number}`)
    .replace(/\w+_\w+/g, label)
    .replace("fit=pad", "setting Fit to Pad")
    .replace("For a longer one, give seconds.", "")
    .replace(/send model=\S+$/, "press Render again.")
    .replace(/: input should be a valid (integer|number)\b.*/, (_, kind) => ` must be a ${kind === "integer" ? "whole " : ""}number.`)
    .replace(": input should be", " must be")
    .replace("WIDTHxHEIGHT", "a width and a height");
}

function clearErrors() {
  one("#error").textContent = "";
  form.querySelectorAll(".fault").forEach((fault) => fault.remove());
  for (const control of form.querySelectorAll("[aria-invalid]")) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-describedby");
  }
}

function showError(error) {
  const field = error.param === "keyframe_seconds" ? "keyframes" : error.param;
  const box = /^\w+$/.test(field ?? "") ? boxOf(field) : null;
  let line = one("#error");
  if (box && !box.hidden) {
    line = Object.assign(document.createElement("p"), { id: "fault", className: "fault", role: "alert" });
    if (box.parentElement.matches(".fields")) box.parentElement.after(line); // A column is too narrow for it.
    else box.append(line);
    box.closest("details")?.setAttribute("open", "");
    const control = one("input, textarea, select", box);
    control?.setAttribute("aria-invalid", "true");
    control?.setAttribute("aria-describedby", "fault");
  }
  line.textContent = inPageWords(error.message, true);
  line.scrollIntoView({ block: "nearest" });
}

// Runs what the user asked for, and shows a refusal at its field.
async function attempt(action) {
  clearErrors();
  try {
    await action();
  } catch (error) {
    showError(error);
  }
}

function showFindings(findings) {
  const asItem = (text) => Object.assign(document.createElement("li"), { textContent: inPageWords(text) });
  one("#findings").replaceChildren(...findings.map(asItem));
}

// The form

// On a server that rewrites, the user's own words are rewritten first. What is rewritten is never sent there again.
function rewritesNext() {
  const goesOnAsBefore = continuing?.id && !form.elements.prompt.value;
  return Boolean(model?.rewrites_prompts) && original === null && !goesOnAsBefore;
}

function showForm() {
  const defaults = model?.defaults ?? {};
  const hasPicture = ["input_reference", "last_frame", "keyframes"].some((field) => chosen[field].length);
  const placeholders = {
    ...defaults,
    prompt: continuing?.id ? "What happens next. If empty, its last prompt goes on." : "What happens, and what is heard",
    seed: continuing?.id ? "next" : "random",
    ...(hasPicture && { size: "auto" }),
    ...(continuing && { size: "the same", seconds: "auto" }),
    ...(continuing?.id && Object.fromEntries(SCHEDULE.map((name) => [name, "the same"]))),
  };
  for (const name of TEXT_FIELDS) form.elements[name].placeholder = placeholders[name] ?? "";

  one("#continuing").hidden = !continuing;
  boxOf("input_reference").hidden = Boolean(continuing);
  one("#continuing span").textContent = `Continues ${continuing?.name}. The seconds are those of the new part.`;
  showPicture(one("#continuing img"), continuing?.picture);
  for (const choice of form.querySelectorAll(".sets-length")) choice.hidden = !chosen[fieldOf(choice)].length;
  form.elements.seconds.disabled = Boolean(fieldThatSetsLength());

  one("#prompt-name").textContent = original === null ? "Prompt" : "Rewritten prompt";
  one("#rewritten").hidden = original === null;
  form.elements.prompt.rows = original === null ? 5 : 12;
  one("#rewrite").hidden = !model?.rewrites_prompts;
  one("#rewrite").classList.toggle("primary", rewritesNext());
  one("#render").classList.toggle("primary", !rewritesNext());
  one("#render").textContent = rewritesNext() ? "Render as typed" : "Render";
}

// Returns the field with whose file the clip is to end, if there is one. The API takes its name as the seconds.
const fieldThatSetsLength = () => fieldsWith(".sets-length :checked").find((field) => chosen[field].length);

function showPicture(image, url) {
  if (image.getAttribute("src") === url) return;
  image.hidden = true; // until it has loaded, since the server reads more formats than a browser
  image.onload = () => (image.hidden = false);
  if (url) image.src = url;
  else image.removeAttribute("src");
}

// Is called after every change that the user makes to the form.
function changed() {
  edits++;
  if (!form.elements.prompt.value) original = null;
  const texts = Object.fromEntries(TEXT_FIELDS.map((name) => [name, form.elements[name].value]));
  localStorage.draft = JSON.stringify({ ...texts, original, continuing: continuing?.file ? null : continuing });
  showForm();
  clearTimeout(checkTimer);
  checkTimer = setTimeout(checkPrompt, 600);
}

function fill(values) {
  for (const name of TEXT_FIELDS) form.elements[name].value = values[name] ?? "";
  one("#schedule").open = SCHEDULE.some((name) => values[name]);
  original = values.original ?? null;
  continuing = values.continuing?.name ? values.continuing : null;
  changed();
}

function fileRow(field, entry, place) {
  const row = one("#file").content.firstElementChild.cloneNode(true);
  one("span", row).textContent = entry.name;
  // A video's sound has a label too, which only the server knows of. So only pictures and videos show theirs.
  if (field === "references" && entry.kind) {
    const number = chosen.references.slice(0, place + 1).filter((other) => other.kind === entry.kind).length;
    one("code", row).textContent = `<${entry.kind} ${number}>`;
  }
  one("label", row).hidden = field !== "keyframes";
  Object.assign(one("input", row), { value: entry.seconds ?? "", ariaLabel: `Time of ${entry.name}, in seconds` });
  one("input", row).oninput = (event) => (entry.seconds = event.target.value);
  one("button", row).ariaLabel = `Remove ${entry.name}`;
  one("button", row).onclick = () => removeFile(field, entry);
  return row;
}

function setFiles(field, entries) {
  const box = boxOf(field);
  for (const entry of chosen[field]) if (entry.file && !entries.includes(entry)) URL.revokeObjectURL(entry.picture);
  chosen[field] = entries;
  if (box.matches(".frame")) {
    showPicture(one("img", box), entries[0]?.picture);
    one("button", box).hidden = !entries.length;
    one("small", box).textContent = entries[0]?.name ?? "Drop or choose";
  } else {
    one("ul", box).replaceChildren(...entries.map((entry, place) => fileRow(field, entry, place)));
  }
}

function removeFile(field, entry) {
  setFiles(field, chosen[field].filter((other) => other !== entry));
  one("input", boxOf(field)).focus();
  clearErrors();
  changed();
}

function entryOf(file) {
  const isPicture = (file.type.startsWith("image/") && file.type !== "image/gif") || /\.hei[cf]$/i.test(file.name);
  const kind = isPicture ? "Picture" : file.type.startsWith("video/") && "Video";
  return { file, name: file.name, kind, picture: URL.createObjectURL(file) };
}

function acceptFiles(box, take) {
  const input = one("input", box);
  const accept = (files) => {
    if (files.length) take([...files]);
    input.value = "";
    clearErrors();
    changed();
  };
  input.onchange = () => accept(input.files);
  box.ondragover = box.ondragleave = box.ondrop = (event) => {
    event.preventDefault();
    box.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") accept(event.dataTransfer.files);
  };
}

for (const field of FILE_FIELDS) {
  const box = boxOf(field);
  acceptFiles(box, (files) => {
    setFiles(field, one("input", box).multiple ? [...chosen[field], ...files.map(entryOf)] : [entryOf(files[0])]);
  });
  if (box.matches(".frame")) one("button", box).onclick = () => removeFile(field, chosen[field][0]);
  setFiles(field, []);
}

acceptFiles(one("#own-video"), ([file]) => {
  continuing = { file, name: file.name };
  form.elements.prompt.focus();
});

one("#continuing button").onclick = () => {
  continuing = null;
  one("#notice").textContent = "";
  form.elements.prompt.focus();
  changed();
};

one("#rewritten button").onclick = () => {
  form.elements.prompt.value = original;
  original = null;
  form.elements.prompt.focus();
  changed();
};

// Takes a number as people type it: with a decimal comma or a unit, or as the word in the empty box.
function typedValue(text) {
  const value = String(text ?? "").trim().replace(/^(\d*),(\d+)\s*s?$/, "$1.$2").replace(/(\d)\s*s$/, "$1");
  return /^(auto|random|next|the same)$/i.test(value) ? "" : value;
}

function orderBody(wantsRewrite) {
  const body = new FormData();
  const addText = (name, text) => body.append(name, new Blob([text])); // As a field, its line ends would change.
  const addFile = (name, entry) => (entry.file ? body.append(name, entry.file) : body.append(`${name}[file_id]`, entry.fileId));
  addText("prompt", form.elements.prompt.value);
  if (original !== null) addText("original_prompt", original);
  body.append("rewrite", wantsRewrite);
  body.append("fit", form.elements.fit.value);
  for (const name of TEXT_FIELDS.slice(1)) body.append(name, typedValue(form.elements[name].value));
  if (fieldThatSetsLength()) body.set("seconds", fieldThatSetsLength());
  if (!body.get("seed") && !continuing?.id) body.set("seed", crypto.getRandomValues(new Uint32Array(1))[0]);
  for (const field of FILE_FIELDS.filter((field) => !boxOf(field).hidden)) {
    for (const entry of chosen[field]) addFile(field, entry);
    if (!chosen[field].length) body.append(field, ""); // or a continued clip's own would be taken over
  }
  for (const entry of chosen.keyframes) {
    const seconds = typedValue(entry.seconds);
    if (!seconds) throw Object.assign(new Error(`Give ${entry.name} a time in seconds.`), { param: "keyframes" });
    body.append("keyframe_seconds", seconds);
  }
  if (continuing?.id) body.append("video[id]", continuing.id);
  else if (continuing) addFile("video", continuing);
  if (continuing?.acceptsModel === model.id) body.append("model", model.id);
  return body;
}

async function checkPrompt() {
  const editsBefore = edits;
  const entries = [continuing, ...Object.values(chosen).flat()];
  const bytes = entries.reduce((sum, entry) => sum + (entry?.file?.size ?? 0), 0);
  const isChecked = (model?.checks_prompts || model?.rewrites_prompts) && !rewritesNext() && form.elements.prompt.value;
  if (!isChecked) return showFindings([]);
  if (bytes > MOST_BYTES_TO_CHECK) return;
  try {
    const review = await call("/v1/prompts", "POST", orderBody(false));
    if (edits === editsBefore) showFindings(review.findings);
  } catch {
    // The form is half filled in. Render says what is wrong.
  }
}

async function rewrite() {
  const typed = form.elements.prompt.value;
  const review = await call("/v1/prompts", "POST", orderBody(true));
  if (form.elements.prompt.value !== typed) throw new Error("The prompt was changed meanwhile. Press Rewrite again.");
  original ??= typed;
  form.elements.prompt.value = review.prompt;
  changed();
  clearTimeout(checkTimer);
  showFindings(review.findings);
  form.elements.prompt.scrollIntoView({ block: "nearest" });
}

async function render() {
  try {
    const video = await call(continuing ? "/v1/videos/extensions" : "/v1/videos", "POST", orderBody(false));
    if (model.checks_prompts) showFindings(video.findings);
  } catch (error) {
    if (error.code === "other_model") continuing.acceptsModel = model.id;
    throw error;
  } finally {
    refresh();
  }
}

// Carries out a press of Render or Rewrite, but only once for a double click or a key that is held down.
async function press(action, activity, isShortcut = false) {
  const isSame = lastPress.edits === edits && (isShortcut || lastPress.action === action);
  if (form.ariaBusy || (isSame && performance.now() - lastPress.time < REPEAT_MS)) return;
  form.ariaBusy = "true";
  one("#activity").textContent = activity;
  await attempt(action);
  one("#activity").textContent = "";
  form.ariaBusy = null;
  lastPress = { action, edits, time: performance.now() };
}

const pressRewrite = (isShortcut) => press(rewrite, "Rewriting…", isShortcut);
const pressRender = (isShortcut) => press(render, "Sending…", isShortcut);
one("#rewrite").onclick = () => pressRewrite(false);
one("#render").onclick = () => pressRender(false);
form.oninput = changed;
form.onkeydown = (event) => {
  if (event.key !== "Enter") return;
  if (event.repeat && event.target !== form.elements.prompt) return event.preventDefault();
  if (event.ctrlKey || event.metaKey) {
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  }
};
form.onsubmit = (event) => {
  event.preventDefault();
  if (rewritesNext()) pressRewrite(true);
  else pressRender(true);
};

// The queue and the gallery

// Puts a clip's files in the form. They stay on the server, which finds them by their ids.
function takeFilesOf(video, fields) {
  const pictures = { input_reference: "first_frame", last_frame: "last_frame" };
  for (const field of FILE_FIELDS) {
    const files = fields.includes(field) ? video.files.filter((file) => file.field === field) : [];
    setFiles(field, files.map((file, place) => ({
      fileId: file.file_id,
      name: files.length > 1 ? `Number ${place + 1} of that clip` : "From that clip",
      seconds: file.seconds,
      picture: pictures[field] && contentOf(video, pictures[field]),
    })));
  }
  form.elements.fit.value = video.fit;
  for (const checkbox of form.querySelectorAll(".sets-length input")) checkbox.checked = false;
  one("#more").open = fieldsWith("#more [data-field] [type=file]").some((field) => chosen[field].length);
}

// Says so if other weights made the clip, and returns whether they did.
function noteOtherWeights(video) {
  const isOther = video.model !== model.id || (video.adapter ?? model.defaults.adapter) !== model.defaults.adapter;
  const notice = `That clip was made by ${weightsOf(video)}. This one will be made by ${weightsOf(model.defaults)}.`;
  one("#notice").textContent = isOther ? notice : "";
  return isOther;
}

const actions = {
  async cancel(video, event) {
    const isStray = event.detail > 1 || (event.detail === 1 && performance.now() - queueShiftedAt < SHIFT_MS);
    if (isStray || event.target.ariaDisabled) return;
    event.target.ariaDisabled = "true";
    try {
      await call(`/v1/videos/${video.id}/cancel`, "POST");
    } catch (error) {
      event.target.ariaDisabled = null;
      if (!["finished", "not_found"].includes(error.code)) throw error;
    }
    await refresh();
  },
  async remove(video, event) {
    if (event.detail > 1 || !confirm("Delete this clip and its folder from the server?")) return;
    await call(`/v1/videos/${video.id}`, "DELETE");
    await refresh();
  },
  continue(video) {
    const acceptsModel = noteOtherWeights(video) && model.id;
    takeFilesOf(video, fieldsWith("[data-goes-on]"));
    fill({ continuing: { id: video.id, name: "this clip", picture: contentOf(video, "thumbnail"), acceptsModel } });
    form.elements.prompt.focus();
  },
  reuse(video) {
    // A schedule belongs to its weights, so one that other weights had is left out.
    const isOther = noteOtherWeights(video);
    const leftOut = SCHEDULE.filter((name) => isOther || video[name] === model.defaults[name]);
    const earlier = video.files.find((file) => file.field === "video");
    takeFilesOf(video, FILE_FIELDS);
    fill({
      ...video,
      ...Object.fromEntries(leftOut.map((name) => [name, ""])),
      seconds: video.added_seconds ?? video.seconds,
      original: video.original_prompt,
      continuing: earlier && { fileId: earlier.file_id, name: "the same video", picture: contentOf(video, "thumbnail") },
    });
    form.elements.prompt.focus();
  },
};

function newCard(template, video) {
  const card = one(template).content.firstElementChild.cloneNode(true);
  card.dataset.id = video.id;
  one(".prompt", card).textContent = video.original_prompt || video.prompt;
  const facts = [weightsOf(video), video.size, `${video.seconds} s`, `${video.num_inference_steps} steps`, `seed ${video.seed}`];
  one(".facts", card).textContent = facts.join(" · ");
  for (const button of card.querySelectorAll("[data-action]")) {
    button.onclick = (event) => attempt(() => actions[button.dataset.action](video, event));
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
  one(".notes", card).textContent = [...video.notes, ...video.findings].map((note) => inPageWords(note)).join(" ");
  if (video.error) {
    Object.assign(one(".message", card), { textContent: inPageWords(video.error.message), hidden: false });
    for (const part of card.querySelectorAll("video, a, [data-action=continue]")) part.remove();
    return card;
  }
  player.poster = contentOf(video, "thumbnail");
  player.src = one("a", card).href = contentOf(video, "video");
  player.onplay = () => document.querySelectorAll("video").forEach((other) => other !== player && other.pause());
  return card;
}

function damagedCard(job, card) {
  if (card) return card;
  card = one("#unreadable").content.firstElementChild.cloneNode(true);
  card.dataset.id = one("h3", card).textContent = job.id;
  one("button", card).onclick = (event) => attempt(() => actions.remove(job, event));
  return card;
}

// Cards that stay are not moved, so a clip plays on and the focus stays where it is. Returns whether any card went.
function show(section, videos, cardFor) {
  const list = one(".items", section);
  const cards = new Map([...list.children].map((card) => [card.dataset.id, card]));
  const gone = [...cards.values()].filter((card) => !videos.some((video) => video.id === card.dataset.id));
  const focused = gone.find((card) => card.contains(document.activeElement));
  const focusedPlace = [...list.children].indexOf(focused);
  gone.forEach((card) => card.remove());
  videos.forEach((video, place) => {
    const card = cardFor(video, cards.get(video.id));
    if (list.children[place] !== card) list.insertBefore(card, list.children[place] ?? null);
  });
  if (focused) {
    // Delete asks first, so its neighbour may take the focus. Another job's Cancel must not.
    const neighbour = list.children[focusedPlace] ?? list.lastElementChild;
    const next = neighbour?.querySelector("[data-action=remove]") ?? one("h2", section);
    next.focus({ preventScroll: true });
  }
  return gone.length > 0;
}

// Returns the id of the oldest clip that is being watched or has the focus. Newer clips must not push it off the page.
function oldestInUse() {
  const isInUse = (card) => card.contains(document.activeElement) || one("video", card)?.played.length > 0 || one("video", card)?.paused === false;
  return [...one("#gallery .items").children].findLast(isInUse)?.dataset.id;
}

async function newest() {
  const videos = [];
  let damaged = [];
  const needsMore = () => videos.filter((video) => !isUnfinished(video)).length <= clipsWanted || videos.at(-1).id >= oldestInUse();
  for (let page = { has_more: true }; page.has_more && needsMore();) {
    page = await call(`/v1/videos?limit=${2 * CLIPS_A_PAGE}${page.last_id ? `&after=${page.last_id}` : ""}`);
    videos.push(...page.data);
    damaged = page.damaged;
  }
  return { videos, damaged };
}

function showDamaged(ids) {
  show(one("#damaged"), ids.map((id) => ({ id })), damagedCard);
  one("#damaged").hidden = !ids.length;
}

function showVideos(videos) {
  if (show(one("#queue"), videos.filter(isUnfinished).reverse(), waitingCard)) queueShiftedAt = performance.now();
  const finished = videos.filter((video) => !isUnfinished(video));
  const inUse = oldestInUse();
  const shown = finished.filter((video, place) => place < clipsWanted || video.id >= inUse);
  const countBefore = one("#gallery .items").children.length;
  show(one("#gallery"), shown, finishedCard);
  if (document.activeElement === one("#older") && shown.length > countBefore && clipsWanted > countBefore) {
    one("video, button", one("#gallery .items").children[countBefore]).focus();
  }
  one("#older").hidden = shown.length === finished.length;
}

function setState(text, kind) {
  if (one("#state").textContent !== text) Object.assign(one("#state"), { textContent: text, className: `tag ${kind}` });
}

async function connect() {
  const isFirst = !model;
  [model] = (await call("/v1/models")).data;
  one("#model").textContent = weightsOf(model.defaults);
  if (isFirst) form.elements.fit.value = model.defaults.fit;
  showForm();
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
    const isReady = wasReady || (await call("/health")).status === "ok";
    const { videos, damaged } = await newest();
    if (turn !== refreshes) return;
    showVideos(videos);
    showDamaged(damaged);
    setState(...(isReady ? ["ready", "ok"] : ["loading the model", "caution"]));
    if (videos.some(isUnfinished)) wait = 400;
  } catch (error) {
    if (turn !== refreshes) return;
    if (error.code === "invalid_api_key") return askForKey();
    setState(error.message, "failed");
  }
  timer = setTimeout(refresh, wait);
}

function askForKey() {
  setState("locked", "caution");
  one("#unlock p").textContent = sessionStorage.apiKey ? "That is not this server's key. Check it, and try again." : "";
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
  clipsWanted = one("#gallery .items").children.length + CLIPS_A_PAGE;
  refresh();
};

fill(JSON.parse(localStorage.draft ?? "{}"));
refresh();
