// The image with its boxes: zoom, pan, selection and pointer gestures. It reports changes, and stores none.

import * as geometry from "./boxes.js";
import { createSvgElement, getElement, setText } from "./dom.js";

// In screen pixels.
const FIT_PADDING = 20;
const DRAG_THRESHOLD = 4;
const HIT_TOLERANCE = 3;
const HANDLE_RADIUS = 4;
const ROTATION_HANDLE_OFFSET = 26;

const MAX_SCALE = 40;
const MIN_PIXELATED_SCALE = 6;
const WHEEL_ZOOM_RATE = 0.002; // per pixel of scrolling; a pinch reports a fifth as much
const MAX_CAPTION_COUNT = 16; // with more boxes, captions would hide the image
const RESIZE_HANDLES = [-1, 0, 1].flatMap((x) => [-1, 0, 1].map((y) => ({ x, y }))).filter(({ x, y }) => x || y);

export class Editor {
  #stage = getElement("stage");
  #picture = getElement("picture");
  #overlay = getElement("overlay");
  #callbacks;
  #size = null;
  #boxes = [];
  #view = { scale: 1, x: 0, y: 0, isFitted: true };
  #pointer = null; // in the stage's pixels
  #gesture = null;
  #selectedKey = null;
  #isPanKeyDown = false;

  /** `callbacks` has getColour(label), getActiveClass(), onChange(oldBox, newBox) and onSelect(). */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    this.#overlay.onpointerdown = (event) => this.#startGesture(event);
    this.#overlay.onpointermove = (event) => this.#movePointer(event);
    this.#overlay.onpointerup = () => this.#finishGesture();
    this.#overlay.onpointercancel = () => this.cancelGesture();
    this.#overlay.onpointerleave = () => {
      this.#pointer = null;
      this.#render();
    };
    this.#overlay.oncontextmenu = (event) => event.preventDefault();
    this.#overlay.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    new ResizeObserver(() => this.#view.isFitted && this.fitImage()).observe(this.#stage);
  }

  get selectedBox() {
    return this.#boxes.find((box) => geometry.getBoxKey(box) === this.#selectedKey);
  }

  /** The box that a key acts on. */
  get targetBox() {
    return this.selectedBox ?? this.#findHoveredBox();
  }

  get isBusy() {
    return this.#gesture !== null;
  }

  set isPanKeyDown(isDown) {
    this.#isPanKeyDown = isDown;
    this.#render();
  }

  /** Show the decoded `picture` element, whose labels refer to `size`. Without arguments, show nothing. */
  showPicture(picture, size = null) {
    if (picture) {
      this.#picture.replaceWith(Object.assign(picture, { id: "picture", alt: "" }));
      this.#picture = picture;
    }
    this.#picture.hidden = !picture;
    [this.#size, this.#boxes, this.#gesture, this.#selectedKey] = [size, [], null, null];
    this.fitImage();
  }

  showBoxes(boxes) {
    this.#boxes = boxes;
    this.#render();
  }

  selectBox(box) {
    this.#selectedKey = geometry.getBoxKey(box) ?? null;
    this.#render();
    this.#callbacks.onSelect();
  }

  cancelGesture() {
    this.#gesture = null;
    this.selectBox(null);
  }

  fitImage() {
    if (this.#size) {
      const [scale, { clientWidth, clientHeight }] = [this.#computeFitScale(), this.#stage];
      const [x, y] = [clientWidth - this.#size.width * scale, clientHeight - this.#size.height * scale];
      this.#view = { scale, x: x / 2, y: y / 2, isFitted: true };
    }
    this.#render();
  }

  zoomImage(factor) {
    if (!this.#size) return;
    const anchor = this.#pointer ?? { x: this.#stage.clientWidth / 2, y: this.#stage.clientHeight / 2 };
    const point = this.#convertToImage(anchor);
    const scale = Math.min(this.#view.scale * factor, MAX_SCALE);
    if (scale <= this.#computeFitScale()) return this.fitImage();
    this.#view = { scale, x: anchor.x - point.x * scale, y: anchor.y - point.y * scale, isFitted: false };
    this.#render();
  }

  #computeFitScale() {
    const [width, height] = [this.#stage.clientWidth, this.#stage.clientHeight].map((side) =>
      Math.max(side - 2 * FIT_PADDING, 1),
    );
    return Math.min(width / this.#size.width, height / this.#size.height, MAX_SCALE);
  }

  #convertToImage({ x, y }) {
    return { x: (x - this.#view.x) / this.#view.scale, y: (y - this.#view.y) / this.#view.scale };
  }

  #trackPointer(event) {
    const bounds = this.#stage.getBoundingClientRect();
    this.#pointer = { x: event.clientX - bounds.left, y: event.clientY - bounds.top };
  }

  #handleWheel(event) {
    event.preventDefault();
    this.#trackPointer(event);
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 5 : 1);
    this.zoomImage(Math.exp(-geometry.clampValue(pixels, -200, 200) * WHEEL_ZOOM_RATE));
  }

  /** Of nested boxes, return the smallest. */
  #findHoveredBox() {
    if (!this.#pointer) return undefined;
    const point = this.#convertToImage(this.#pointer);
    return this.#boxes
      .filter((box) => geometry.containsPoint(box, point, HIT_TOLERANCE / this.#view.scale))
      .sort((first, second) => first.w * first.h - second.w * second.h)[0];
  }

  /** Return the handles of `box`, with their screen offsets from its centre. */
  #listHandles(box) {
    const [halfWidth, halfHeight] = [(box.w * this.#view.scale) / 2, (box.h * this.#view.scale) / 2];
    return [
      ...RESIZE_HANDLES.map((handle) => ({ ...handle, dx: handle.x * halfWidth, dy: handle.y * halfHeight })),
      { isRotation: true, dx: 0, dy: -halfHeight - ROTATION_HANDLE_OFFSET },
    ];
  }

  /** Return what a drag from the pointer would do. Inside an unselected box it draws, for crowded scenes. */
  #planGesture() {
    const [box, { scale }] = [this.selectedBox, this.#view];
    if (this.#isPanKeyDown) return { type: "pan", cursor: "grab" };
    if (box) {
      const point = this.#convertToImage(this.#pointer);
      const local = geometry.convertToBoxFrame(box, point);
      const measureDistance = ({ dx, dy }) => Math.hypot(local.x * scale - dx, local.y * scale - dy);
      const [handle] = this.#listHandles(box).sort((a, b) => measureDistance(a) - measureDistance(b));
      if (measureDistance(handle) <= 2 * HANDLE_RADIUS) {
        if (handle.isRotation) return { type: "rotate", box, cursor: "grab" };
        const axis = !handle.x ? "ns" : !handle.y ? "ew" : handle.x === handle.y ? "nwse" : "nesw";
        return { type: "resize", box, handle, cursor: `${axis}-resize` };
      }
      if (geometry.containsPoint(box, point, 0)) return { type: "move", box, cursor: "move" };
    }
    return { type: "draw", cursor: "crosshair" };
  }

  #startGesture(event) {
    if (!this.#size || this.#gesture) return;
    this.#trackPointer(event);
    const hoveredBox = this.#findHoveredBox();
    if (event.button === 2 || (event.button === 0 && event.ctrlKey)) {
      if (hoveredBox) this.#callbacks.onChange(hoveredBox, null);
      return;
    }
    this.#overlay.setPointerCapture(event.pointerId);
    const plan = event.button === 1 ? { type: "pan", cursor: "grab" } : this.#planGesture();
    const startPoint = this.#convertToImage(this.#pointer);
    this.#gesture = { ...plan, hoveredBox, start: this.#pointer, startPoint, hasMoved: false };
  }

  #movePointer(event) {
    this.#trackPointer(event);
    const gesture = this.#gesture;
    if (gesture) {
      const { x, y } = this.#pointer;
      gesture.hasMoved ||= Math.hypot(x - gesture.start.x, y - gesture.start.y) > DRAG_THRESHOLD;
      if (gesture.type === "pan") {
        const { scale } = this.#view;
        const [left, top] = [x - gesture.startPoint.x * scale, y - gesture.startPoint.y * scale];
        this.#view = { scale, x: left, y: top, isFitted: false };
      } else if (gesture.hasMoved) {
        gesture.preview = this.#computePreview(gesture, this.#convertToImage(this.#pointer));
      }
    }
    this.#render();
  }

  #computePreview({ type, box, handle, startPoint }, point) {
    const clampedPoint = geometry.clampPoint(point, this.#size);
    if (type === "move") return geometry.moveBox(box, point.x - startPoint.x, point.y - startPoint.y, this.#size);
    if (type === "resize") return geometry.resizeBox(box, handle, box.angle ? point : clampedPoint);
    if (type === "rotate") return geometry.rotateBox(box, point);
    const corner = geometry.clampPoint(startPoint, this.#size);
    return geometry.createBox(corner, clampedPoint, this.#callbacks.getActiveClass());
  }

  #finishGesture() {
    if (!this.#gesture) return;
    const { type, box, preview, hoveredBox } = this.#gesture;
    this.#gesture = null;
    if (preview) {
      const newBox = geometry.normaliseBox(preview);
      if (Math.min(newBox.w, newBox.h) >= geometry.MIN_SIDE) {
        this.#callbacks.onChange(box ?? null, newBox);
        // It is shown before the server replies, so that it does not flicker.
        const oldKey = geometry.getBoxKey(box);
        this.#boxes = [...this.#boxes.filter((other) => geometry.getBoxKey(other) !== oldKey), newBox];
        this.selectBox(box && newBox);
      }
    } else if (type === "draw" || type === "move") {
      const isAccepted = hoveredBox && geometry.isSuggestion(hoveredBox);
      this.selectBox(isAccepted ? null : hoveredBox);
      if (isAccepted) this.#callbacks.onChange(hoveredBox, hoveredBox);
    }
    this.#render();
  }

  #render() {
    const { scale, x, y } = this.#view;
    if (this.#size) {
      const [width, height] = [`${this.#size.width * scale}px`, `${this.#size.height * scale}px`];
      Object.assign(this.#picture.style, { left: `${x}px`, top: `${y}px`, width, height });
      this.#picture.classList.toggle("enlarged", scale >= MIN_PIXELATED_SCALE);
    }
    setText("zoom-fit", `${Math.round(100 * scale)}%`);
    const { preview, box: draggedBox } = this.#gesture ?? {};
    const hiddenKey = preview && geometry.getBoxKey(draggedBox);
    const boxes = this.#boxes.filter((box) => !hiddenKey || geometry.getBoxKey(box) !== hiddenKey);
    const selectedBox = preview && draggedBox ? preview : this.selectedBox;
    const hoveredBox = this.#gesture ? null : this.#findHoveredBox();
    getElement("shapes").replaceChildren(
      ...[...boxes, ...(preview ? [preview] : [])].map((box) =>
        this.#createShape(box, box === selectedBox, box === hoveredBox),
      ),
    );
    const plan = this.#gesture ?? (this.#pointer && this.#size ? this.#planGesture() : {});
    this.#overlay.style.cursor = plan.type === "draw" && hoveredBox ? "pointer" : (plan.cursor ?? "");
    const pointer = plan.type === "draw" && this.#pointer;
    const path = pointer && `M0 ${pointer.y}H${this.#stage.clientWidth}M${pointer.x} 0V${this.#stage.clientHeight}`;
    getElement("crosshair").setAttribute("d", path || "");
  }

  #createShape(box, isSelected, isHovered) {
    const [centre, { scale, x, y }] = [geometry.getCentre(box), this.#view];
    const [width, height] = [box.w * scale, box.h * scale];
    const bounds = { x: -width / 2, y: -height / 2, width, height };
    const kind = geometry.isSuggestion(box) ? "suggestion" : box.is_ignored ? "ignored" : "object";
    const shape = createSvgElement(
      "g",
      {
        class: `shape ${kind}${isSelected ? " selected" : ""}${isHovered ? " hovered" : ""}`,
        transform: `translate(${x + centre.x * scale} ${y + centre.y * scale}) rotate(${-box.angle})`,
      },
      createSvgElement("rect", { class: "halo", ...bounds }),
      createSvgElement("rect", { class: "outline", ...bounds }),
    );
    shape.style.setProperty("--colour", this.#callbacks.getColour(box.label));
    if (isSelected || isHovered || this.#boxes.length <= MAX_CAPTION_COUNT) {
      const caption = { suggestion: `${box.label}?`, ignored: "ignored", object: box.label }[kind];
      shape.append(createSvgElement("text", { x: bounds.x, y: bounds.y - 7 }, caption));
    }
    for (const { dx, dy, isRotation } of isSelected ? this.#listHandles(box) : []) {
      const side = 2 * HANDLE_RADIUS;
      const square = { x: dx - HANDLE_RADIUS, y: dy - HANDLE_RADIUS, width: side, height: side };
      shape.append(createSvgElement("rect", { class: "handle", ...square, rx: isRotation ? HANDLE_RADIUS : 1 }));
    }
    return shape;
  }
}
