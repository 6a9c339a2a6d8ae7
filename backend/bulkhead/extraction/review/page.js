// A record is a tree. An object has `fields`, and a list has `items`, a `blank` item and the leaf for being `empty`.
// A leaf has `id`, `json`, `kind` and `checked`, and `original` once it is corrected.

const { name, documents } = JSON.parse(byId("data").textContent);
const QUEUE_WINDOW = 60;
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
const history = [];
let editing = null; // {text, fault, isNewItem}
let isStored = true;

function byId(id) {
  return document.getElementById(id);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// The record

function* rowsOf(node, path = [], item = null) {
  if (node.fields) {
    for (const [key, inner] of node.fields) yield* rowsOf(inner, [...path, key], item);
  } else if (node.items?.length) {
    for (const [index, inner] of node.items.entries()) yield* rowsOf(inner, [...path, index], { list: node, index });
  } else if (node.items) {
    yield { leaf: node.empty, path, item, emptyList: node };
  } else {
    yield { leaf: node, path, item };
  }
}

// A list counts as touched once an item is removed, or one of its values is checked.
function isTouched(node) {
  if (node.fields) return node.fields.some(([, inner]) => isTouched(inner));
  return node.items ? node.empty.checked || node.items.some(isTouched) : node.checked;
}

function* uncheckedIn(node, path = []) {
  if (node.fields) for (const [key, inner] of node.fields) yield* uncheckedIn(inner, [...path, key]);
  else if (!isTouched(node)) yield pointerOf(path);
  else for (const [index, inner] of (node.items ?? []).entries()) yield* uncheckedIn(inner, [...path, index]);
}

function jsonOf(node) {
  if (node.fields) return `{${node.fields.map(([key, inner]) => `${JSON.stringify(key)}: ${jsonOf(inner)}`).join(", ")}}`;
  if (node.items?.length) return `[${node.items.map(jsonOf).join(", ")}]`;
  return (node.empty ?? node).json;
}

function pointerOf(path) {
  return path.map((step) => `/${String(step).replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");
}

function plain(json) {
  return json.startsWith('"') ? JSON.parse(json) : json;
}

// Returns the JSON for what a person typed, or throws a message.
function parsed(typed, kind) {
  const text = typed.trim();
  if (!text) return "null";
  if (kind === "number") {
    const number = /^-?\d+,\d\d?$/.test(text) ? text.replace(",", ".") : text.replace(/,(?=\d{3}(,\d{3})*\.\d)/g, "");
    if (!JSON_NUMBER.test(number)) throw new Error("Write a number like 1234.50");
    return number;
  }
  if (kind === "date" && (!/^\d{4}-\d\d-\d\d$/.test(text) || !new Date(text).toJSON()?.startsWith(text))) {
    throw new Error("Write a date like 2026-03-04, with the month before the day");
  }
  return JSON.stringify(kind === "json" ? JSON.parse(text) : text);
}

// Storage

function storageKey(doc) {
  return `bulkhead-review-${doc.key}`;
}

function warn(text) {
  const always = isStored ? "" : "This browser cannot store your work. Save the labels before you leave the page.";
  Object.assign(byId("alert"), { textContent: text || always, hidden: !(text || always) });
}

function withStorage(work) {
  try {
    work();
  } catch {
    isStored = false;
    warn("");
  }
}

function setTree(doc, tree) {
  doc.tree = tree;
  doc.rows = [...rowsOf(tree)];
  doc.byId = new Map(doc.rows.map((row) => [row.leaf.id, row]));
  doc.checked = doc.rows.filter((row) => row.leaf.checked).length;
}

function load(doc) {
  withStorage(() => (doc.tree = JSON.parse(localStorage.getItem(storageKey(doc))) ?? doc.tree));
  setTree(doc, doc.tree);
}

function store(doc) {
  setTree(doc, doc.tree);
  withStorage(() => localStorage.setItem(storageKey(doc), JSON.stringify(doc.tree)));
}

function change(work) {
  history.push({ place: current, tree: JSON.stringify(current.doc.tree) });
  work();
  store(current.doc);
}

function save() {
  const lines = documents.filter((doc) => isTouched(doc.tree)).map((doc) => {
    const unchecked = [...uncheckedIn(doc.tree)];
    const head = JSON.stringify({ source: doc.source, text: doc.text, unchecked });
    return `${head.slice(0, -1)},"answer":${jsonOf(doc.tree)}}\n`;
  });
  if (!lines.length) return warn("There is nothing to save until a value is checked.");
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(element("a", ""), { href, download: `${name}.labels.jsonl` }).click();
}

// Moving about

// If a file reads its storage before its first frame, Chromium sometimes gives it one that is empty and never saved.
await new Promise(requestAnimationFrame);
documents.forEach(load);
const confidenceOf = ({ doc, id }) => doc.places[id]?.confidence ?? 0;
const queue = documents
  .flatMap((doc) => (doc.rows.length ? doc.rows.map((row) => ({ doc, id: row.leaf.id })) : [{ doc, id: null }]))
  .sort((one, other) => confidenceOf(one) - confidenceOf(other));
const rowAt = ({ doc, id }) => doc.byId.get(id);
const isListed = (place) => place.id === null || rowAt(place);
const isOpen = (place) => rowAt(place)?.leaf.checked === false;
let position = Math.max(0, queue.findIndex(isOpen));
let current = queue[position];

function goTo(place) {
  current = place;
  editing = null;
}

function step(direction, isWanted = isListed) {
  for (let distance = 1; distance <= queue.length; distance++) {
    const index = (position + direction * distance + queue.length) % queue.length;
    if (isWanted(queue[index])) return goTo(queue[(position = index)]);
  }
}

// After a value that was reached within its document, the queue goes on where it was.
function advance() {
  if (isOpen(queue[position])) goTo(queue[position]);
  else step(1, isOpen);
}

function stepInDocument(direction) {
  const { doc } = current;
  const row = doc.rows.at((doc.rows.indexOf(rowAt(current)) + direction) % doc.rows.length);
  if (row) goTo({ doc, id: row.leaf.id });
}

// What a person does

function settle(json) {
  const { leaf, item } = rowAt(current);
  change(() => {
    leaf.original ??= leaf.json;
    Object.assign(leaf, { json, checked: true });
    if (leaf.original === json) delete leaf.original;
  });
  editing = null;
  const { doc } = current;
  const isNew = (row) => !(row.leaf.id in doc.places) && !row.leaf.checked;
  const next = item && doc.rows.find((row) => row.item?.list === item.list && isNew(row));
  if (next) goTo({ doc, id: next.leaf.id });
  else advance();
}

function edit() {
  const { json, kind } = rowAt(current).leaf;
  if (kind === "boolean") return settle(String(json !== "true"));
  const selection = getSelection();
  const selected = byId("text").contains(selection.anchorNode) ? selection.toString().replace(/\s+/g, " ").trim() : "";
  editing = { text: selected || (json === "null" ? "" : plain(json)) };
}

function finishEditing(text) {
  let json;
  try {
    json = parsed(text, rowAt(current).leaf.kind);
  } catch (error) {
    editing.fault = error.message;
    return;
  }
  settle(json);
}

function acceptDocument() {
  change(() => current.doc.rows.forEach((row) => (row.leaf.checked = true)));
  advance();
}

function addItem() {
  const { item, emptyList } = rowAt(current);
  const list = emptyList ?? item?.list;
  if (!list) return;
  const added = structuredClone(list.blank);
  const rows = [...rowsOf(added)];
  rows.forEach((row) => (row.leaf.id = `added-${Math.random()}`));
  change(() => list.items.splice(emptyList ? 0 : item.index + 1, 0, added));
  queue.push(...rows.map((row) => ({ doc: current.doc, id: row.leaf.id })));
  goTo({ doc: current.doc, id: rows[0].leaf.id });
  if (rows[0].leaf.kind !== "boolean") editing = { text: "", isNewItem: true };
}

function removeItem() {
  const { doc } = current;
  const { item } = rowAt(current);
  if (!item) return;
  const index = doc.rows.indexOf(rowAt(current));
  change(() => {
    item.list.items.splice(item.index, 1);
    item.list.empty.checked = true;
  });
  goTo({ doc, id: doc.rows[Math.min(index, doc.rows.length - 1)].leaf.id });
}

function undo() {
  const last = history.pop();
  if (!last) return;
  last.place.doc.tree = JSON.parse(last.tree);
  store(last.place.doc);
  goTo(last.place);
}

const onValue = (work) => () => rowAt(current) && work();
const COMMANDS = [
  { keys: ["Enter"], label: "Accept", run: onValue(() => settle(rowAt(current).leaf.json)) },
  { keys: ["e"], label: "Correct", run: onValue(edit) },
  { keys: ["n"], label: "Absent", run: onValue(() => settle(rowAt(current).emptyList ? "[]" : "null")) },
  { keys: ["a"], label: "Accept the record", run: onValue(acceptDocument) },
  { keys: ["ArrowDown", "j"], shown: "↓", label: "Next", run: () => step(1) },
  { keys: ["ArrowUp", "k"], shown: "↑", label: "Back", run: () => step(-1) },
  { keys: ["ArrowRight", "l"], shown: "→", label: "Next field", run: () => stepInDocument(1) },
  { keys: ["ArrowLeft", "h"], run: () => stepInDocument(-1) },
  { keys: ["+", "="], label: "Add item", run: onValue(addItem) },
  { keys: ["x"], label: "Remove item", run: onValue(removeItem) },
  { keys: ["u"], label: "Undo", run: undo },
  { keys: ["s"], label: "Save", run: save },
];

// Drawing

function badge(place) {
  const leaf = rowAt(place)?.leaf;
  if (!leaf) return element("span", "badge low", "failed");
  if (leaf.checked) return element("span", "badge checked", "original" in leaf ? "✓ corrected" : "✓");
  const confidence = confidenceOf(place);
  const level = confidence < 0.5 ? "low" : confidence < 0.85 ? "middle" : "";
  return element("span", `badge ${level}`, `${Math.floor(confidence * 100)}%`);
}

function drawRow(tag, place, title, isCurrent, onClick) {
  const json = rowAt(place)?.leaf.json ?? "null";
  const isNothing = ["null", '""', "[]", "{}"].includes(json);
  const value = element("span", isNothing ? "value nothing" : "value", !rowAt(place) ? "no record" : isNothing ? "nothing" : plain(json));
  const row = element(tag, isCurrent ? "row current" : "row", element("span", "name", title), badge(place), value);
  row.onclick = (event) => event.target.tagName === "TEXTAREA" || act(onClick);
  return row;
}

function titleOf(row) {
  return row.path.map((step) => (typeof step === "number" ? step + 1 : step)).join(" › ");
}

function drawQueue() {
  const first = Math.max(0, position - QUEUE_WINDOW);
  const rows = queue.slice(first, position + QUEUE_WINDOW).flatMap((place, offset) => {
    if (!isListed(place)) return [];
    const title = [rowAt(place) && titleOf(rowAt(place)), place.doc.source.split("/").at(-1)].filter(Boolean).join(" · ");
    return drawRow("li", place, title, first + offset === position, () => goTo(queue[(position = first + offset)]));
  });
  byId("queue").replaceChildren(...rows);
}

function drawRecord() {
  const { doc } = current;
  const at = Math.max(0, doc.rows.indexOf(rowAt(current)));
  const rows = doc.rows.slice(Math.max(0, at - 200), at + 200).map((row) => {
    const place = { doc, id: row.leaf.id };
    const isCurrent = place.id === current.id;
    const drawn = drawRow("div", place, titleOf(row), isCurrent, () => (isCurrent ? edit() : goTo(place)));
    const { span, page } = doc.places[place.id] ?? {};
    const hints = [page && `page ${page}`, "original" in row.leaf && `was ${plain(row.leaf.original)}`];
    const isUnplaced = !span && !page && /^("[^"]|[-\d])/.test(row.leaf.json) && !row.leaf.checked;
    if (isUnplaced) hints.push("not spelt out in the text");
    if (isCurrent && editing) {
      drawn.lastChild.replaceWith(Object.assign(element("textarea", ""), { value: editing.text, rows: 1, ariaLabel: titleOf(row) }));
      drawn.append(element("span", editing.fault ? "hint fault" : "hint", editing.fault ?? "Enter keeps it, and Esc cancels"));
    } else if (hints.some(Boolean)) {
      drawn.append(element("span", "hint", hints.filter(Boolean).join(" · ")));
    }
    return drawn;
  });
  byId("record").replaceChildren(...rows);
}

let shownDocument = null;

// Spans may overlap, so the text is cut at the edges of them all. They count code points, and strings do not.
function drawText(doc) {
  const characters = Array.from(doc.text);
  const spans = Object.entries(doc.places).filter(([, place]) => place.span);
  const edges = [...new Set([0, characters.length, ...spans.flatMap(([, place]) => place.span)])].sort((a, b) => a - b);
  const indexOf = new Map(edges.map((edge, index) => [edge, index]));
  const owners = edges.map(() => []);
  for (const [id, { span }] of spans) {
    for (let index = indexOf.get(span[0]); index < indexOf.get(span[1]); index++) owners[index].push(id);
  }
  const pieces = document.createDocumentFragment();
  for (const [index, ids] of owners.slice(0, -1).entries()) {
    const text = characters.slice(edges[index], edges[index + 1]).join("");
    const choose = () => getSelection().isCollapsed && doc.byId.has(ids[0]) && act(() => goTo({ doc, id: ids[0] }));
    pieces.append(ids.length ? Object.assign(element("mark", "", text), { ids, onclick: choose }) : text);
  }
  byId("text").replaceChildren(pieces);
}

function drawDocument() {
  const { doc, id } = current;
  if (shownDocument !== doc) {
    shownDocument = doc;
    byId("source").textContent = doc.source;
    byId("notes").replaceChildren(...doc.notes.map((note) => element("p", "note", note)));
    byId("images").replaceChildren(...doc.images.map((src) => Object.assign(element("img", ""), { src, alt: "A scanned page" })));
    drawText(doc);
    byId("paper").scrollTop = 0;
  }
  for (const mark of byId("text").children) mark.classList.toggle("current", mark.ids.includes(id));
}

function draw() {
  const checked = documents.reduce((sum, doc) => sum + doc.checked, 0);
  const total = documents.reduce((sum, doc) => sum + doc.rows.length, 0);
  Object.assign(byId("bar"), { max: total, value: checked });
  byId("count").textContent = checked === total ? `All ${total} values are checked` : `${checked} of ${total} values checked`;
  drawQueue();
  drawRecord();
  drawDocument();
  for (const pane of ["queue", "record"]) byId(pane).querySelector(".current")?.scrollIntoView({ block: "nearest" });
  byId("text").querySelector(".current")?.scrollIntoView({ block: "center" });
  const box = document.querySelector("textarea");
  box?.focus();
  box?.select();
}

function act(work) {
  warn("");
  work();
  draw();
}

document.addEventListener("keydown", (event) => {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (event.isComposing || (event.target.tagName === "BUTTON" && event.key === "Enter")) return;
  let work;
  if ((event.ctrlKey || event.metaKey) && event.key === "s") work = editing ? () => {} : save;
  else if (editing && event.key === "Escape") work = editing.isNewItem ? undo : () => (editing = null);
  else if (editing && event.key === "Enter" && !event.shiftKey) work = () => finishEditing(editing.text);
  else if (!editing && !hasModifier) work = COMMANDS.find(({ keys }) => keys.includes(event.key.length > 1 ? event.key : event.key.toLowerCase()))?.run;
  if (!work) return;
  event.preventDefault();
  act(work);
});
document.addEventListener("input", (event) => (editing.text = event.target.value));
addEventListener("storage", (event) => act(() => documents.filter((doc) => storageKey(doc) === event.key).forEach(load)));
addEventListener("beforeunload", (event) => (editing || (!isStored && history.length)) && event.preventDefault());

// A click must not take the focus from the page, or Enter would press the button again.
function wire(button, run) {
  return Object.assign(button, { onmousedown: (event) => event.preventDefault(), onclick: () => act(run) });
}

wire(byId("save"), save);
for (const { keys, shown, label, run } of COMMANDS.filter((command) => command.label)) {
  byId("keys").append(wire(element("button", "", element("kbd", "", shown ?? keys[0]), label), run));
}
document.title = byId("title").textContent = `Review of ${name}`;
draw();
