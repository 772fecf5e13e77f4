// Helpers that build elements. Names are only ever set as text, never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const CLASS_COLOURS = [
  "#38e0ff", "#ffd23f", "#ff6fb5", "#7dff7a", "#b79bff", "#ff9548", "#5cf2c8", "#ff6b6b", "#8fb8ff", "#d9f56b",
];

export const getElement = (id) => document.getElementById(id);
export const getClassColour = (index) => CLASS_COLOURS[Math.max(index, 0) % CLASS_COLOURS.length];

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** An unchanged text keeps its node, and so the user's selection. */
export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

/** Show `text` in the element, or hide the element if `text` is empty. */
export function setMessage(id, text) {
  setText(id, text);
  getElement(id).hidden = !text;
}

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;
}
