// The page's state and actions. The server owns the labels: each action sends an edit and shows the reply.

import { requestJson } from "./api.js";
import { getBoxKey, isSuggestion, normaliseBox } from "./boxes.js";
import { ClassList } from "./class_list.js";
import { formatCount, getClassColour, getElement, setMessage, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { ImageList } from "./image_list.js";
import { showModelStatus } from "./model_panel.js";
import { bindShortcuts } from "./shortcuts.js";

const POLL_INTERVAL = 200; // ms
const HIDDEN_POLL_INTERVAL = 2000;
const TOAST_DURATION = 4000;
const ZOOM_FACTOR = 1.4;

const project = await requestJson("project");
const sensitivity = getElement("sensitivity");
const undoStack = []; // each entry is a function that applies a change, and returns its inverse
const redoStack = [];
let status = await requestJson("status");
let currentIndex = null;
let image = null; // the server's description of the current image, once its pixels are shown
let activeClass = null;
let progressRevision = null;
let actionQueue = Promise.resolve();
let toastTimer;

const imageList = new ImageList(project.names, (index) => enqueueAction(() => openImage(index)));
const classList = new ClassList({ onChoose: chooseClass, onChange: changeClass });
const editor = new Editor({
  getColour: (label) => getClassColour(status.classes.findIndex(({ name }) => name === label)),
  getActiveClass: () => activeClass,
  onChange: replaceBox,
  onSelect: () => setText("hint", getHint()),
});

// Rendering

function listSuggestions() {
  return image?.suggestions.filter(({ margin }) => margin >= -sensitivity.valueAsNumber) ?? [];
}

function getHint() {
  if (!image) return "";
  if (editor.selectedBox) return "Drag the box or its handles. 1 to 9 set its class, and X removes it.";
  if (image.is_complete) return "Everything outside the boxes is learnt as background.";
  if (listSuggestions().length) return "Click a dashed box to accept it, or right-click to reject it.";
  if (image.suggestions.length) {
    return "Draw any object without a box, or press ] for less certain suggestions. Then complete the image.";
  }
  if (image.boxes.length) return "Draw more boxes. Once every object has one, mark the image complete.";
  return "Drag a box round an object. You need not box them all.";
}

function renderPage() {
  if (!status.classes.some(({ name }) => name === activeClass)) activeClass = status.classes[0].name;
  classList.showClasses(status.classes, activeClass);
  showModelStatus(status, project.model_path);
  const [completeCount, imageCount] = [status.complete_count, project.names.length];
  setText("progress-text", `${completeCount.toLocaleString("en")} of ${imageCount.toLocaleString("en")} done`);
  getElement("progress").value = completeCount / imageCount;
  getElement("undo").disabled = !undoStack.length;
  getElement("redo").disabled = !redoStack.length;
}

function renderImage() {
  const suggestions = listSuggestions();
  editor.showBoxes([...suggestions, ...(image?.boxes ?? [])]);
  const isTouched = image?.boxes.length || image?.rejected_count;
  const state = image?.is_complete ? "complete" : isTouched ? "partial" : "unlabelled";
  getElement("image-state").className = `badge ${state}`;
  setText("image-state", { complete: "Complete", partial: "Partly labelled", unlabelled: "Unlabelled" }[state]);
  setText("hint", getHint());
  setText("suggestion-count", `${suggestions.length} in this image`);
  setText("accept-text", suggestions.length ? `Accept ${suggestions.length}` : "Accept all");
  setText("complete-text", image?.is_complete ? "Reopen" : "Complete");
  getElement("accept-all").disabled = !suggestions.length;
  getElement("complete").disabled = !image;
}

function showToast(message, isError = false) {
  setMessage("toast", message);
  getElement("toast").classList.toggle("error", isError);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setMessage("toast", ""), TOAST_DURATION);
}

// Synchronising with the server

/** Actions run one at a time, so that they apply in the user's order. */
function enqueueAction(action) {
  actionQueue = actionQueue
    .then(action)
    .catch((error) => {
      showToast(error.message, true);
      renderImage(); // removes a box that was not saved
    })
    .then(renderPage);
}

/** A reply may arrive after a newer one, or after the user has left its image. */
function updateImage(reply) {
  if (reply.index !== image?.index || reply.revision < image.revision) return;
  if (reply.error && reply.error !== image.error) showToast(reply.error, true);
  image = reply;
  renderImage();
}

function updateStatus(reply) {
  if (reply.revision < status.revision) return;
  const haveClassesChanged = JSON.stringify(reply.classes) !== JSON.stringify(status.classes);
  status = reply;
  renderPage();
  if (haveClassesChanged) renderImage(); // for their colours
}

async function pollServer() {
  try {
    updateStatus(await requestJson("status"));
    const isStale = image && (image.revision !== status.revision || image.model_version !== status.model_version);
    if (isStale && !editor.isBusy) updateImage(await requestJson(`images/${image.index}`));
    if (progressRevision !== status.revision) {
      const { revision } = status;
      imageList.showProgress((await requestJson("progress")).images);
      progressRevision = revision;
    }
    setMessage("connection-error", "");
  } catch (error) {
    setMessage("connection-error", error.message);
  }
  setTimeout(pollServer, document.hidden ? HIDDEN_POLL_INTERVAL : POLL_INTERVAL);
}

// Navigation

async function loadPicture(index) {
  const picture = Object.assign(new Image(), { src: `api/images/${index}/pixels` });
  await picture.decode().catch(async () => {
    await requestJson(`images/${index}/pixels`); // rejects with the cause
    throw new Error("The browser cannot show this image.");
  });
  return picture;
}

async function openImage(index) {
  if (index === image?.index) return;
  [currentIndex, image] = [index, null];
  imageList.showCurrent(index);
  history.replaceState(null, "", `#${index}`);
  try {
    const [description, picture] = await Promise.all([requestJson(`images/${index}`), loadPicture(index)]);
    image = description;
    editor.showPicture(picture, { width: image.width, height: image.height });
    setMessage("image-error", "");
  } catch (error) {
    editor.showPicture();
    setMessage("image-error", error.message);
  }
  setText("image-name", project.names[index]);
  renderImage();
}

async function openNextImage() {
  const { index } = await requestJson("next", { current_index: currentIndex });
  if (index === null && currentIndex !== null) showToast("Every other image is complete.");
  await openImage(index ?? currentIndex ?? 0);
}

function stepThroughList(offset) {
  enqueueAction(() => project.names[currentIndex + offset] && openImage(currentIndex + offset));
}

// Changes

function recordChange(inverse) {
  undoStack.push(inverse);
  redoStack.length = 0;
}

/** A change that fails, as after a conflicting edit in another tab, is dropped. */
function replayChange(source, destination) {
  enqueueAction(async () => source.length && destination.push(await source.pop()()));
}

/** Return the server's reply, and a function that undoes the edit. */
async function sendEdit(index, edit) {
  const reply = await requestJson(`images/${index}/edits`, edit);
  updateImage(reply.image);
  const undoEdit = async () => {
    await openImage(index);
    return (await sendEdit(index, reply.inverse)).undoEdit;
  };
  return { inverse: reply.inverse, undoEdit };
}

function editImage(edit, onSaved) {
  if (!image) return;
  const { index } = image;
  enqueueAction(async () => {
    const { inverse, undoEdit } = await sendEdit(index, edit);
    if (Object.values(inverse).some((value) => (Array.isArray(value) ? value.length : value !== null))) {
      recordChange(undoEdit);
    }
    await onSaved?.();
  });
}

/** Either box may be null. Replacing a suggestion accepts it, and removing one rejects it. */
function replaceBox(oldBox, newBox) {
  const edit = { add: newBox ? [newBox] : [] };
  if (oldBox && !isSuggestion(oldBox)) edit.remove = [oldBox];
  else if (oldBox && !newBox) edit.reject = [oldBox];
  const isSelected = oldBox && getBoxKey(oldBox) === getBoxKey(editor.selectedBox);
  const isAnswered = oldBox && isSuggestion(oldBox) && (!newBox || newBox === oldBox);
  editImage(edit, () => {
    if (!isSelected || editor.selectedBox) return;
    editor.selectBox(isAnswered ? listSuggestions()[0] : newBox && normaliseBox(newBox));
  });
}

function toggleComplete() {
  if (!image || image.is_complete) return editImage({ is_complete: false });
  const openCount = listSuggestions().length;
  editImage({ is_complete: true }, () => {
    if (openCount) showToast(`Completed. ${formatCount(openCount, "unanswered suggestion")} became background.`);
    return openNextImage();
  });
}

function selectNextSuggestion() {
  const suggestions = listSuggestions();
  editor.selectBox(suggestions[(suggestions.indexOf(editor.selectedBox) + 1) % suggestions.length]);
}

function chooseClass(name) {
  activeClass = name ?? activeClass;
  const box = editor.selectedBox;
  if (name && box && box.label !== name) replaceBox(box, { ...box, label: name });
  renderPage();
}

async function sendClassChange(oldName, newName) {
  const reply = await requestJson("classes", { old_name: oldName, new_name: newName });
  if (newName && [null, activeClass].includes(oldName)) activeClass = newName;
  updateStatus(reply);
  return () => sendClassChange(newName, oldName);
}

function changeClass(oldName, newName) {
  enqueueAction(async () => recordChange(await sendClassChange(oldName, newName)));
}

function stepSensitivity(stepCount) {
  sensitivity.stepUp(stepCount);
  renderImage();
}

// Bindings

const applyToTarget = (action) => () => editor.targetBox && action(editor.targetBox);
const removeTarget = applyToTarget((box) => replaceBox(box, null));
const buttonActions = {
  "accept-all": () => editImage({ add: listSuggestions() }),
  complete: toggleComplete,
  next: () => enqueueAction(openNextImage),
  undo: () => replayChange(undoStack, redoStack),
  redo: () => replayChange(redoStack, undoStack),
  "zoom-in": () => editor.zoomImage(ZOOM_FACTOR),
  "zoom-out": () => editor.zoomImage(1 / ZOOM_FACTOR),
  "zoom-fit": () => editor.fitImage(),
  train: () => enqueueAction(async () => updateStatus(await requestJson("train", {}))),
  "show-help": () => getElement("help").showModal(),
  "show-report": () => getElement("report").showModal(),
};
for (const [id, action] of Object.entries(buttonActions)) getElement(id).onclick = action;
for (const dialog of document.querySelectorAll("dialog")) dialog.querySelector("button").onclick = () => dialog.close();
sensitivity.oninput = renderImage;

bindShortcuts(
  {
    a: buttonActions["accept-all"],
    c: toggleComplete,
    n: buttonActions.next,
    s: selectNextSuggestion,
    y: applyToTarget((box) => isSuggestion(box) && replaceBox(box, box)),
    i: applyToTarget((box) => replaceBox(box, { ...box, label: box.label || activeClass, is_ignored: !box.is_ignored })),
    x: removeTarget,
    delete: removeTarget,
    backspace: removeTarget,
    escape: () => editor.cancelGesture(),
    arrowleft: () => stepThroughList(-1),
    arrowright: () => stepThroughList(1),
    "[": () => stepSensitivity(-1),
    "]": () => stepSensitivity(1),
    "+": buttonActions["zoom-in"],
    "=": buttonActions["zoom-in"],
    "-": buttonActions["zoom-out"],
    0: buttonActions["zoom-fit"],
    "?": buttonActions["show-help"],
    "ctrl+z": buttonActions.undo,
    "ctrl+shift+z": buttonActions.redo,
    "ctrl+y": buttonActions.redo,
    ...Object.fromEntries(
      Array.from({ length: 9 }, (_, index) => [index + 1, () => chooseClass(status.classes[index]?.name)]),
    ),
  },
  {
    " ": (isDown) => (editor.isPanKeyDown = isDown),
    h: (isDown) => getElement("stage").classList.toggle("hiding", isDown),
  },
);

setText("label-path", `Every change is saved to ${project.label_path}`);
renderPage();
const requestedIndex = Number.parseInt(location.hash.slice(1));
enqueueAction(() => (project.names[requestedIndex] ? openImage(requestedIndex) : openNextImage()));
pollServer();
