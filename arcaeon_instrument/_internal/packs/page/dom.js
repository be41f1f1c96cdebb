// Helpers for building the page. Recorded text only ever becomes a text node.

const byId = (id) => document.getElementById(id);

// Control and direction characters are spelled out, so that they cannot reorder what is around them.
const visible = (text) =>
  String(text).replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g, (character) =>
    `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);

function element(spec, properties, ...children) {
  const [tag, ...classes] = spec.split(".");
  const made = document.createElement(tag);
  const { style, ...rest } = properties ?? {};
  made.classList.add(...classes.filter(Boolean));
  Object.assign(made, rest);
  Object.assign(made.style, style);
  for (const child of children.flat()) {
    if (child != null && child !== false) made.append(child instanceof Node ? child : visible(child));
  }
  return made;
}

const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const moment = (timestamp) => String(timestamp ?? "").slice(0, 19).replace("T", " ");
const percent = (share) => `${Math.max(0, Math.min(100, share * 100))}%`;
const cut = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
const spelled = (value, indent) => (typeof value === "string" ? value : JSON.stringify(value, null, indent) ?? "");

function duration(milliseconds) {
  if (!Number.isFinite(milliseconds)) return "";
  if (milliseconds < 1000) return `${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
  return milliseconds < 120000 ? `${(milliseconds / 1000).toFixed(1)} s` : `${(milliseconds / 60000).toFixed(1)} min`;
}

const toneOf = (status) =>
  status === "ok" ? "good" : ["error", "denied", "unfinished", "killed"].includes(status) ? "bad" : "doubt";
const badge = (status) => element(`span.badge.${toneOf(status)}`, null, String(status).replace("_", " "));
