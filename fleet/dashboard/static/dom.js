// Elements are built from nodes and strings, never from markup, so a run's text stays text.
"use strict";

function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// Rebuilds a part only when its data has changed, which keeps selections and scroll positions.
// The keyboard's focus goes to the like of the control that had it.
function fill(element, data, build) {
  const key = JSON.stringify(data);
  if (element.shown === key) return;
  element.shown = key;
  const nameOf = (control) => `${control.tagName} ${control.name || control.ariaLabel || control.textContent}`;
  const like = (name) => [...element.querySelectorAll("a, button, input, select, summary")].filter((control) => nameOf(control) === name);
  const focused = element.contains(document.activeElement) && nameOf(document.activeElement);
  const nth = like(focused).indexOf(document.activeElement);
  element.replaceChildren(...el("div", {}, build()).childNodes);
  if (focused) (like(focused)[nth] ?? like(focused)[0])?.focus({ preventScroll: true });
}

function table(heads, rows) {
  const row = (cells) => el("tr", {}, cells.map((cell, i) => el("td", { "data-head": heads[i] }, cell ?? "–")));
  return el("table", {}, el("thead", {}, el("tr", {}, heads.map((head) => el("th", {}, head)))), el("tbody", {}, rows.map(row)));
}

const number = (value) => value.toLocaleString("en-US");
const brief = (value) => (value == null ? null : String(+value.toPrecision(3)));
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const muted = (...words) => el("span", { class: "muted" }, words);
const listed = (...parts) => parts.flat().filter(Boolean).join(" · ");
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const byName = (things) => [...things].sort((a, b) => naturally(a.name, b.name));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function ago(seconds) {
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([least]) => seconds >= least) ?? [];
  return size ? `${count(Math.floor(seconds / size), unit)} ago` : "just now";
}

// The whole view is in the address: #run=a&run=b&step=5&sort=-reward&page=2&from=1&to=50.
const place = () => new URLSearchParams(location.hash.slice(1));

function address(changes, from = place()) {
  for (const [name, value] of Object.entries(changes)) {
    from.delete(name);
    for (const one of [value ?? []].flat()) if (one !== "") from.append(name, one);
  }
  return `#${from}`;
}

// Each control is named for the part of the address that it sets.
function form(label, go, ...controls) {
  const onsubmit = (event) => {
    event.preventDefault();
    go(Object.fromEntries(new FormData(event.target)));
  };
  return el("form", { "aria-label": label, onsubmit }, controls);
}

function select(name, label, options, chosen = place().get(name) ?? "") {
  const all = options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  const control = el("select", { name, "aria-label": label, onchange: ({ target }) => target.form.requestSubmit() },
    all.map(([value, words]) => el("option", { value, selected: value === chosen }, words)));
  return el("label", {}, label, control);
}

const input = (name, label, attributes) => el("label", {}, label, el("input", { name, value: place().get(name), ...attributes }));

const visit = (changes) => (location.hash = address(changes));
