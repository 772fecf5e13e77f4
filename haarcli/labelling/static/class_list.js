// The list of classes: choosing, adding, renaming and removing.

import { createElement, getClassColour, getElement } from "./dom.js";

const SHORTCUT_COUNT = 9;

export class ClassList {
  #list = getElement("class-list");
  #callbacks;
  #renderedState = "";

  /** `callbacks` has onChoose(name) and onChange(oldName, newName). */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    const input = getElement("new-class");
    input.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      if (event.key === "Enter" && input.value.trim()) callbacks.onChange(null, input.value.trim());
      input.value = "";
      input.blur();
    };
  }

  showClasses(classes, activeName) {
    const state = JSON.stringify([classes, activeName]);
    if (state === this.#renderedState || this.#list.querySelector("input")) return;
    this.#renderedState = state;
    this.#list.replaceChildren(...classes.map((item, index) => this.#createRow(item, index, activeName, classes)));
  }

  #createRow({ name, box_count: boxCount }, index, activeName, classes) {
    const createAction = (text, onclick) => createElement("button", { className: "plain action", onclick }, text);
    const chooser = createElement(
      "button",
      { className: "plain choose", title: name, onclick: () => this.#callbacks.onChoose(name) },
      createElement("kbd", {}, index < SHORTCUT_COUNT ? `${index + 1}` : ""),
      createElement("span", { className: "name" }, name),
      createElement("span", { className: "muted" }, boxCount.toLocaleString("en")),
    );
    chooser.ariaPressed = name === activeName;
    const row = createElement("li", {}, chooser, createAction("Rename", () => this.#startRenaming(row, name)));
    if (!boxCount && classes.length > 1) {
      row.append(createAction("Remove", () => this.#callbacks.onChange(name, null)));
    }
    row.style.setProperty("--colour", getClassColour(index));
    return row;
  }

  #startRenaming(row, name) {
    const children = [...row.children];
    const input = createElement("input", { value: name, ariaLabel: "Class name", maxLength: 200 });
    input.onkeydown = (event) => {
      if (event.key === "Escape") input.value = name;
      if (!event.isComposing && ["Enter", "Escape"].includes(event.key)) input.blur();
    };
    input.onblur = () => {
      row.replaceChildren(...children);
      if (![name, ""].includes(input.value.trim())) this.#callbacks.onChange(name, input.value.trim());
    };
    row.replaceChildren(input);
    input.focus();
    input.select();
  }
}
