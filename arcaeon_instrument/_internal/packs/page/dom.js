// Helpers for building the page, and for showing recorded values. Recorded text only ever becomes a text node.

const byId = (id) => document.getElementById(id);

// Control and direction characters are spelled out, so that they cannot reorder what is around them.
const visible = (text) =>
  String(text).replace(/\r\n/g, "\n")
    .replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g, (character) =>
      `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

function element(spec, properties, ...children) {
  const [tag, ...classes] = spec.split(".");
  const made = document.createElement(tag);
  const { style, dataset, ...rest } = properties ?? {};
  made.classList.add(...classes.filter(Boolean));
  Object.assign(made, rest);
  Object.assign(made.style, style);
  Object.assign(made.dataset, dataset);
  return fill(made, children);
}

// This takes a list, because a function cannot take as many arguments as a long report has children.
function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) parent.append(child instanceof Node ? child : visible(child));
  }
  return parent;
}

const button = (text, onclick, style = "") => element(`button.${style}`, { type: "button", onclick }, text);

// Returns a section that makes its content only when it is opened.
function folded(summary, contentOf, open = false) {
  const section = element("details", { open }, element("summary", null, summary));
  section.ontoggle = () => {
    if (section.open && section.children.length === 1) section.append(element("div", null, contentOf()));
  };
  section.ontoggle();
  return section;
}

const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const moment = (timestamp) => String(timestamp ?? "").slice(0, 19).replace("T", " ");
const percent = (share) => `${Math.max(0, Math.min(100, share * 100))}%`;
const cut = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
const inWords = (code) => String(code).replaceAll("_", " ");

function duration(milliseconds) {
  if (!Number.isFinite(milliseconds)) return "";
  if (milliseconds < 1000) return `${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
  return milliseconds < 120000 ? `${(milliseconds / 1000).toFixed(1)} s` : `${(milliseconds / 60000).toFixed(1)} min`;
}

const BAD_STATUSES = ["error", "denied", "unfinished", "killed", "changed"];
const toneOf = (status) => (status === "ok" ? "good" : BAD_STATUSES.includes(status) ? "bad" : "doubt");
const badge = (status) => element(`span.badge.${toneOf(status)}`, null, inWords(status));

const isNested = (value) => typeof value === "object" && value !== null && !JSON.isRawJSON?.(value);
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value) ?? "");

// Tools often return JSON as text. It is shown as a structure, unless that would lose some of the text.
function unpacked(value) {
  if (typeof value !== "string" || !/^\s*[[{]/.test(value)) return value;
  try {
    const structure = parsed(value);
    const squeezed = (text) => text.replace(/\s/g, "").replace(/\\u[0-9a-f]{4}/gi, (escape) => JSON.parse(`"${escape}"`));
    return squeezed(JSON.stringify(structure)) === squeezed(value) ? structure : value;
  } catch {
    return value;
  }
}

// Returns a value in the form `name=value`, for the table and for searching.
function inOneLine(given) {
  const inner = (member) => (isNested(unpacked(member)) ? `(${inOneLine(member)})` : asText(member));
  const value = unpacked(given);
  if (!isNested(value)) return asText(value);
  if (Array.isArray(value)) return value.map(inner).join(", ");
  return Object.entries(value).map(([name, member]) => `${name}=${inner(member)}`).join(" ");
}

// Returns a value as nested lists, with no quotes or escapes, for readers who are not programmers.
function drawValue(given) {
  const value = unpacked(given);
  const isEmpty = isNested(value) ? !Object.keys(value).length : value === "";
  if (isEmpty || value === null) return element("i.quiet", null, isEmpty ? "empty" : "none");
  if (!isNested(value)) return element("span.text", null, asText(value));
  if (Array.isArray(value)) return element("ol", null, value.map((member) => element("li", null, drawValue(member))));
  return element("ul.members", null, Object.entries(value).map(([name, member]) =>
    element("li", null, element("span.name", null, `${name}: `), drawValue(member))));
}
