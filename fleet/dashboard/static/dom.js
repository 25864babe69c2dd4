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
function fill(element, data, build) {
  const key = JSON.stringify(data);
  if (element.shown === key) return;
  element.shown = key;
  element.replaceChildren(...el("div", {}, build()).childNodes);
}

function table(heads, rows) {
  const row = (cells) => el("tr", {}, cells.map((cell, i) => el("td", { "data-head": heads[i] }, cell ?? "–")));
  return el("table", {}, el("thead", {}, el("tr", {}, heads.map((head) => el("th", {}, head)))), el("tbody", {}, rows.map(row)));
}

const number = (value) => value.toLocaleString("en-US");
const brief = (value) => (value == null ? null : String(+value.toPrecision(3)));
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const byName = (things) => [...things].sort((a, b) => naturally(a.name, b.name));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

// The whole view is in the address: #run=a&run=b&step=5&page=2&from=1&to=50.
const place = () => new URLSearchParams(location.hash.slice(1));

function address(changes, from = place()) {
  for (const [name, value] of Object.entries(changes)) {
    from.delete(name);
    for (const one of [value ?? []].flat()) from.append(name, one);
  }
  return `#${from}`;
}
