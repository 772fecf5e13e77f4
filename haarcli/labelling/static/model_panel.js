// What the model is doing, how good it is, and the result of the final training.

import { createSvgElement, formatCount, getElement, setText } from "./dom.js";

const CHART = { width: 240, height: 36, minBarCount: 12 }; // the first two as in the viewBox

const formatPercent = (fraction) => (fraction === null ? "–" : `${Math.round(100 * fraction)}%`);
const formatBoxCount = (count) => formatCount(count, "box", "boxes");
const quoteArgument = (text) => (/^[\w./\\:-]+$/.test(text) ? text : `"${text}"`);

export function showModelStatus(status, modelPath) {
  const boxCount = status.classes.reduce((sum, item) => sum + item.box_count, 0);
  const [className, text] = describeActivity(status, boxCount);
  getElement("activity").className = className;
  setText("activity", text);
  showQuality(status.quality);
  showFinalTraining(status, boxCount, modelPath);
}

function describeActivity({ activity, error, has_model: hasModel, trained_box_count: trainedCount }, boxCount) {
  if (activity === "saving") return ["busy", "Training the final model…"];
  if (activity === "starting" && boxCount) return ["busy", "Preparing; the first run is slower…"];
  if (activity === "drafting" || activity === "refining") return ["busy", "Learning from your boxes…"];
  if (error) return ["error", error];
  if (trainedCount) return ["ready", `Learnt from ${formatBoxCount(trainedCount)}`];
  if (hasModel) return ["ready", "Suggesting with the given model"];
  return boxCount ? ["busy", "Learning from your boxes…"] : ["", "Waiting for the first box"];
}

function showQuality({ recall, precision, image_count: imageCount, history }) {
  setText("recall", formatPercent(recall));
  setText("precision", formatPercent(precision));
  setText(
    "quality-note",
    imageCount
      ? `On the last ${formatCount(imageCount, "completed image")}, before the model saw your answers.`
      : "Complete an image that had suggestions, to see how good they were.",
  );
  const pitch = CHART.width / Math.max(history.length, CHART.minBarCount);
  const createBar = (index, fraction, className) => {
    const height = fraction * CHART.height;
    const bounds = { x: index * pitch, y: CHART.height - height, width: pitch - 3, height };
    return createSvgElement("rect", { class: className, ...bounds, rx: 2 });
  };
  getElement("history").replaceChildren(
    ...history.flatMap((score, index) => [createBar(index, 1, "track"), createBar(index, score, "score")]),
  );
}

function showFinalTraining({ final, revision }, boxCount, modelPath) {
  const isStale = final.revision !== revision;
  const descriptions = {
    none: `Saves to ${modelPath}`,
    running: `Training ${modelPath}. You can keep labelling.`,
    saved: `Saved ${modelPath}${isStale ? ", before your latest changes" : ""}`,
    failed: "Training failed.",
  };
  setText("final-state", descriptions[final.state]);
  const wasRunning = getElement("final").dataset.state === "running";
  const hasFinished = final.state === "saved" || final.state === "failed";
  getElement("final").dataset.state = final.state;
  getElement("train").disabled = !boxCount || final.state === "running";
  getElement("show-report").hidden = !hasFinished;
  if (!hasFinished) return;
  setText("report-title", descriptions[final.state]);
  setText("report-text", final.message);
  setText("report-command", `haar detect photo.jpg -m ${quoteArgument(modelPath)} --draw boxes.jpg`);
  getElement("report-usage").hidden = final.state !== "saved";
  if (wasRunning) getElement("report").showModal();
}
