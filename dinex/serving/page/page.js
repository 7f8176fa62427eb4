// Text reaches the page only through textContent, value and append, so it is never parsed as HTML.
const $ = (id) => document.getElementById(id);
const formatPercent = (probability) => `${(100 * probability).toFixed(1)}%`;
const EDIT_DEBOUNCE_MS = 250;
const CHECK_NOTES = {
  supports: "Checked: it supports the answer.",
  contradicts: "Checked: it points to another answer.",
  restates: "Checked: it only restates the input.",
  unrelated: "Checked: it is unrelated to the input.",
};
const REPLACED_NOTE = "The predictor read this one, and it failed the check. The reason above was written for the answer, and passed.";
const STATUS_NOTES = {
  loading: "Working…",
  changed: "Out of date: the input has changed. Press Answer.",
  editing: "Out of date: the explanation has changed.",
  failed: "Out of date: the last request failed.",
};
const STORAGE_KEY = "dinex-form";
const WORD_HEIGHT = 22;
const LINKS_PER_WORD = 2;

let models = [], examples = [], lastResult, pendingRequest, editTimer;
// The selected model, and the text of every field by name. The API key is never stored.
const savedForm = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? { values: {} };

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS($("alignment").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// The message goes after `anchor`, which is next to what the user has just used.
function showError(message, anchor = $("submit")) {
  $("problem").hidden = !message;
  $("problem").textContent = message ?? "";
  if (!message) return;
  anchor.after($("problem"));
  $("problem").scrollIntoView({ block: "nearest" });
}

// Any status marks the visible result as not belonging to the visible input.
function setStatus(status) {
  const isShown = status === "loading" || (status && !$("result").hidden);
  $("status").hidden = !isShown;
  $("status").textContent = STATUS_NOTES[status] ?? "";
  $("empty").hidden = isShown || !$("result").hidden;
  $("output").ariaBusy = status === "loading";
  $("result").classList.toggle("stale", Boolean(status));
}

function cancelRequest() {
  pendingRequest?.abort();
  clearTimeout(editTimer);
}

// The explanations on the page were for another input, so they can no longer be edited.
function invalidateResult(status) {
  cancelRequest();
  lastResult = undefined;
  for (const control of [...getExplanationInputs(), $("restore")]) control.disabled = true;
  setStatus(status);
}

function saveForm() {
  savedForm.model = getSelectedModel().name;
  for (const input of getFieldInputs()) savedForm.values[input.name] = input.value;
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(savedForm));
}

async function fetchJson(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(`.${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server could not be reached. Check that it is running, and try again.");
  });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response.json();
  if (response.status === 401) throw new Error($("key").value ? "The API key was rejected." : "");
  const errorBody = await response.json().catch(() => null);
  throw new Error(errorBody?.error?.message.replace(/^row 1:? /, "") ?? `The server returned HTTP ${response.status}.`);
}

const getSelectedModel = () => models[$("model").selectedIndex];
const getFieldInputs = () => [...$("fields").querySelectorAll("textarea")];
const getExplanationInputs = () => [...$("explanations").querySelectorAll("textarea")];

function showForm() {
  const model = getSelectedModel();
  const names = [...model.fields];
  if (!model.labels) names.push("choices");
  const fieldSignature = [...names].sort().join();
  if (model.explanations === "gold") names.push("explanation");
  $("fields").replaceChildren(...names.map((name) => {
    const title = name === "choices" ? "Choices, one a line" : name[0].toUpperCase() + name.slice(1);
    return createElement("label", {}, title, createElement("textarea", { name, required: true, value: savedForm.values[name] ?? "" }));
  }));
  const builtinExamples = examples
    .filter(({ labels }) => String(labels) === String(model.labels))
    .flatMap(({ rows }) => rows.filter((row) => Object.keys(row).sort().join() === fieldSignature));
  const matchingExamples = model.examples.length ? model.examples : builtinExamples;
  const buttons = matchingExamples.map((row) =>
    createElement("button", { type: "button", onclick: () => submitExample(row) }, Object.values(row).flat().join(" · ")));
  $("examples").replaceChildren(...(buttons.length ? [createElement("h2", {}, "Examples"), ...buttons] : []));
  $("result").hidden = true;
  invalidateResult();
  showError();
  saveForm();
}

function submitForm() {
  saveForm();
  invalidateResult("changed");
  const emptyInputs = getFieldInputs().filter((input) => !input.value.trim());
  // A task with several texts may leave some empty. The server names one that it needs.
  if (emptyInputs.length < getFieldInputs().length) return requestPrediction(readFormRow());
  emptyInputs[0].focus();
  showError(`Enter the ${emptyInputs[0].name}.`);
}

function submitExample(row) {
  for (const input of getFieldInputs()) input.value = [row[input.name] ?? ""].flat().join("\n");
  $("ask").requestSubmit();
}

function readFormRow() {
  const readValue = (input) => (input.name === "choices" ? input.value.split("\n") : input.value);
  return Object.fromEntries(getFieldInputs().map((input) => [input.name, readValue(input)]));
}

async function requestPrediction(row, isEdited = false) {
  const model = getSelectedModel();
  const hasExplanations = model.explanations !== "none";
  const query = new URLSearchParams({ model: model.name });
  if (model.endpoint === "/v1/interpret") query.set("attention", true);
  if (hasExplanations) {
    query.set("show_input", true);
    query.set("without_explanation", true);
  }
  if (isEdited) query.set("use_explanation", true);
  cancelRequest();
  const controller = new AbortController();
  pendingRequest = controller;
  showError();
  setStatus("loading");
  if (!isEdited) $("status").scrollIntoView({ block: "nearest" });
  try {
    const body = JSON.stringify(row);
    const prediction = await fetchJson(`${model.endpoint}?${query}`, { method: "POST", body, signal: controller.signal });
    if (controller.signal.aborted) return;
    if (!isEdited) lastResult = { row, prediction };
    showPrediction(prediction, isEdited);
    if (!isEdited) $("output").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (controller.signal.aborted) return;
    setStatus("failed");
    showError(error.message, isEdited ? $("status") : $("submit"));
  }
}

function showPrediction(prediction, isEdited) {
  $("result").hidden = $("restore").disabled = false;
  setStatus();
  $("label").textContent = prediction.label ?? "No answer";
  $("hash").textContent = prediction.model_hash;
  $("notes").textContent = [
    prediction.input_unreadable && `The model cannot read this input: ${prediction.unreadable_reason}.`,
    prediction.abstained && "The model abstains: its confidence is below the threshold.",
    prediction.input_truncated && "The input was truncated to fit the model.",
    prediction.truncated && "An explanation was truncated at its length limit.",
  ].filter(Boolean).join(" ");
  showProbabilities(prediction);
  $("reasons").hidden = $("legend").hidden = !prediction.explanations?.length;
  $("edited").hidden = $("restore").hidden = !isEdited;
  $("read").textContent = prediction.predictor_input?.join("\n\n") ?? "";
  if (!isEdited) showExplanations(prediction);
  showCheck(prediction);
  $("depth").hidden = !prediction.layer_weights?.length;
  if (prediction.layer_weights?.length) showLayers(prediction);
}

function showProbabilities(prediction) {
  const probabilities = Object.entries(prediction.probabilities);
  const list = $("probabilities");
  // Reuse the row elements, so that their bars animate.
  if (list.children.length !== probabilities.length) {
    list.replaceChildren(...probabilities.map(() => {
      const track = createElement("div", { className: "track" }, createElement("div", { className: "fill" }), createElement("span", { className: "tick" }));
      return createElement("div", { className: "share" }, createElement("span"), track, createElement("span"));
    }));
  }
  probabilities.forEach(([label, probability], index) => {
    const line = list.children[index];
    const [name, track, figure] = line.children;
    const [fill, tick] = track.children;
    const erasedProbability = prediction.probabilities_without_explanation?.[label];
    line.classList.toggle("chosen", label === prediction.label);
    name.textContent = label;
    figure.textContent = fill.style.width = formatPercent(probability);
    tick.hidden = erasedProbability === undefined;
    tick.style.left = tick.title = formatPercent(erasedProbability ?? 0);
  });
}

function showExplanations(prediction) {
  const texts = prediction.explanations ?? [];
  $("explanations").replaceChildren(...texts.map((value, index) => {
    const title = texts.length > 1 ? `For ${getSelectedModel().labels[index]}` : "";
    return createElement("label", {}, title, createElement("textarea", { value, ariaLabel: title || "Explanation" }));
  }));
}

function showCheck(prediction) {
  const check = prediction.explanation_check;
  const isRejected = Boolean(check) && prediction.explanation_attempt !== 1;
  $("verdict").hidden = !isRejected;
  $("replacement").textContent = prediction.explanation ?? "No explanation passed the check.";
  $("heading").textContent = isRejected ? "Rejected" : "Because";
  const isReplaced = prediction.explanation_attempt > 1;
  $("check").textContent = isReplaced ? REPLACED_NOTE : CHECK_NOTES[check] ?? "";
}

function showLayers(prediction) {
  const weights = prediction.layer_weights;
  $("layers").replaceChildren(...weights.map((weight, index) => {
    const column = createElement("div", { className: "column" });
    column.style.height = `${(66 * weight) / weights[prediction.layer - 1]}%`;
    const properties = {
      type: "button",
      className: ["lower", "middle", "higher"][Math.floor((3 * (index + 0.5)) / weights.length)],
      ariaLabel: `Layer ${index + 1}: ${formatPercent(weight)}`,
      onclick: () => showAlignment(prediction, index),
    };
    return createElement("button", properties, createElement("span", {}, `${Math.round(100 * weight)}%`), column, createElement("span", {}, index + 1));
  }));
  showAlignment(prediction, prediction.layer - 1);
}

function showAlignment(prediction, layer) {
  const buttons = [...$("layers").children];
  buttons.forEach((button, index) => (button.ariaPressed = index === layer));
  const { fields } = getSelectedModel();
  const [target, source] = [fields[0], fields.at(-1)];
  const weights = prediction.attention[source][target][layer];
  const [targetWords, sourceWords] = [prediction.words[target], prediction.words[source]];
  // One unit is one pixel, so that the words keep their size on a narrow screen.
  const width = $("depth").clientWidth;
  const [left, middle, right] = [0.34 * width, 0.5 * width, 0.66 * width];
  const height = WORD_HEIGHT * Math.max(targetWords.length, sourceWords.length);
  const getY = (words, index) => (height - WORD_HEIGHT * words.length) / 2 + WORD_HEIGHT * (index + 0.5);
  const maxWeight = Math.max(...weights.flat()) || 1;
  const links = weights.flatMap((wordWeights, from) =>
    [...wordWeights.keys()].sort((a, b) => wordWeights[b] - wordWeights[a]).slice(0, LINKS_PER_WORD).map((to) => {
      const [start, end, strength] = [getY(targetWords, to), getY(sourceWords, from), wordWeights[to] / maxWeight];
      const d = `M${left},${start}C${middle},${start} ${middle},${end} ${right},${end}`;
      return createSvgElement("path", { d, "stroke-width": 0.6 + 3.4 * strength, "stroke-opacity": 0.12 + 0.88 * strength });
    }));
  const createWordColumn = (words, x, anchor) =>
    words.map((word, index) => createSvgElement("text", { x, y: getY(words, index) + 5, "text-anchor": anchor }, word));
  const level = buttons[layer].className;
  $("aligned").textContent = `Layer ${layer + 1} (${level}): from ${source} to ${target}`;
  $("alignment").setAttribute("viewBox", `0 0 ${width} ${height}`);
  $("alignment").setAttribute("class", level);
  $("alignment").replaceChildren(...links, ...createWordColumn(targetWords, left - 6, "end"), ...createWordColumn(sourceWords, right + 6, "start"));
}

async function initializePage() {
  try {
    examples = await fetchJson("/examples.json");
    ({ models } = await fetchJson("/v1/models"));
    $("model").replaceChildren(...models.map(({ name }) => createElement("option", {}, name)));
    $("model").selectedIndex = Math.max(0, models.findIndex(({ name }) => name === savedForm.model));
    $("main").hidden = $("chooser").hidden = false;
    showForm();
  } catch (error) {
    showError(error.message, $("unlock"));
  }
}

const withoutDefault = (handler) => (event) => {
  event.preventDefault();
  handler();
};
$("unlock").onsubmit = withoutDefault(initializePage);
$("ask").onsubmit = withoutDefault(submitForm);
$("fields").oninput = () => {
  saveForm();
  invalidateResult("changed");
};
$("model").onchange = showForm;
$("restore").onclick = () => {
  cancelRequest();
  showError();
  showPrediction(lastResult.prediction, false);
};
$("explanations").oninput = () => {
  cancelRequest();
  setStatus("editing");
  $("edited").hidden = $("restore").hidden = false;
  const explanation = getExplanationInputs().map((input) => input.value);
  // An empty box is an edit in progress.
  if (explanation.every((text) => text.trim())) {
    editTimer = setTimeout(() => requestPrediction({ ...lastResult.row, explanation }, true), EDIT_DEBOUNCE_MS);
  }
};
initializePage();
