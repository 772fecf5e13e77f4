// The list of images. Only the visible rows exist, so that its length does not matter.

import { createElement, getElement } from "./dom.js";

const ROW_HEIGHT = 30; // pixels, as in style.css

export class ImageList {
  #viewport = getElement("image-list");
  #rows = getElement("image-rows");
  #names;
  #onOpen;
  #progress = new Map();
  #currentIndex = null;

  constructor(names, onOpen) {
    [this.#names, this.#onOpen] = [names, onOpen];
    this.#rows.style.height = `${names.length * ROW_HEIGHT}px`;
    this.#viewport.onscroll = () => this.#render();
    new ResizeObserver(() => this.#render()).observe(this.#viewport);
  }

  /** `images` has the index, box count and completeness of each touched image. */
  showProgress(images) {
    this.#progress = new Map(images.map(([index, boxCount, isComplete]) => [index, { boxCount, isComplete }]));
    this.#render();
  }

  showCurrent(index) {
    this.#currentIndex = index;
    const [top, { scrollTop, clientHeight }] = [index * ROW_HEIGHT, this.#viewport];
    if (top < scrollTop || top + ROW_HEIGHT > scrollTop + clientHeight) {
      this.#viewport.scrollTop = top - clientHeight / 2;
    }
    this.#render();
  }

  #render() {
    const first = Math.max(Math.floor(this.#viewport.scrollTop / ROW_HEIGHT), 0);
    const names = this.#names.slice(first, first + Math.ceil(this.#viewport.clientHeight / ROW_HEIGHT) + 1);
    this.#rows.replaceChildren(...names.map((name, offset) => this.#createRow(name, first + offset)));
  }

  #createRow(name, index) {
    const progress = this.#progress.get(index);
    const state = progress ? (progress.isComplete ? "complete" : "partial") : "";
    const row = createElement(
      "button",
      { className: `image-row ${state}`, title: name, onclick: () => this.#onOpen(index) },
      createElement("span", { className: "name" }, name.split(/[\\/]/).at(-1)),
      createElement("span", { className: "muted" }, progress ? `${progress.boxCount}` : ""),
    );
    row.ariaCurrent = index === this.#currentIndex;
    row.style.top = `${index * ROW_HEIGHT}px`;
    return row;
  }
}
