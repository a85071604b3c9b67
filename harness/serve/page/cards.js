// One card for each thing that waits for a person: who asks, what for, and the controls that settle it.
//
// Each field is in a form with the button that sends it, and that button comes next. So Enter, or Tab and Enter, does
// what the words were typed for, and while there are any, the buttons that would ignore them are off.

import { linkTo } from "./address.js";
import { parse } from "./api.js";
import { argumentList } from "./blocks.js";
import { button, element } from "./dom.js";
import { literal, moment } from "./words.js";

const REMEMBER = [
  ["Just this once", {}],
  ["These arguments, in this conversation", { remember: "conversation", exact: true }],
  ["Any arguments, in this conversation", { remember: "conversation" }],
  ["These arguments, everywhere", { remember: "store", exact: true }],
  ["Any arguments, everywhere", { remember: "store" }],
];

function jsonOrText(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

// `submit` gets the form's fields. What it throws is shown on the card.
function form(card, key, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    try {
      submit(event.target.elements);
    } catch (error) {
      card.change({ fault: error.message });
    }
  };
  return element("form.actions", { key, onsubmit }, children);
}

function field(card, label) {
  const oninput = ({ target }) => card.change({ typed: target.value.trim() !== "" });
  return element("input", { name: "words", placeholder: label, ariaLabel: label, autocomplete: "off", oninput });
}

function needed(text, what) {
  if (!text?.trim()) throw new Error(what);
  return text;
}

const submit = (label, style = "", properties = {}) => element(`button.effect.${style}`, properties, label);
const verb = (card, label, style, ...decision) =>
  button(label, () => card.send(...decision), `effect.${style}`, { disabled: card.typed });
const abort = (card, label = "Abort", done = "Aborted") => verb(card, label, "danger", done, "abort");
const mode = (card, label, to) =>
  button(label, () => card.change({ mode: to, typed: false, fault: null }, true), "link", { key: label });

const editable = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

function editors({ arguments: values }) {
  const editor = (name, defaultValue, placeholder = "") =>
    element("label.editor", element("span", name), element("textarea", { rows: 1, defaultValue, placeholder }));
  const given = Object.entries(values).map(([name, value]) => editor(literal(name), editable(value)));
  return element("div.editors", given, editor("others", "", '{"name": "value"}'));
}

// A field that was left alone keeps its value exactly, which a trip through a text box wouldn't.
function edited({ arguments: values }, fields) {
  const boxes = [...fields].filter((each) => each instanceof HTMLTextAreaElement);
  const json = (name, text) => {
    try {
      return parse(text);
    } catch {
      throw new Error(`The field "${name}" must be JSON.`);
    }
  };
  const changed = Object.entries(values).flatMap(([name, value], place) => {
    const { value: text, defaultValue } = boxes[place];
    return text === defaultValue.replace(/\r\n?/g, "\n")
      ? []
      : [[name, typeof value === "string" ? text : json(name, text)]];
  });
  const others = json("others", boxes.at(-1).value.trim() || "{}");
  if (others?.constructor !== Object) throw new Error('The field "others" must be a JSON object.');
  const changes = { ...Object.fromEntries(changed), ...others };
  return Object.keys(changes).length ? { ...values, ...changes } : undefined;
}

function approval(card) {
  const { matter } = card;
  if (card.mode === "answer") {
    const answer = ({ words }) =>
      card.send("Answered", "answer", { result: jsonOrText(needed(words.value, "Type the result first.")) });
    return [
      form(card, "answer", answer, field(card, "Result, without running it"), submit("Answer", "primary")),
      links(mode(card, "Back", null)),
    ];
  }
  const editing = card.mode === "edit";
  const approve = (fields) => {
    const changed = editing ? edited(matter, fields) : undefined;
    const remembering = REMEMBER[fields.remember.selectedIndex][1];
    const done = `Approved${changed ? " with changes" : ""}${remembering.remember ? ", and remembered" : ""}`;
    card.send(done, "approve", { arguments: changed, ...remembering });
  };
  const remember = element(
    "select",
    { name: "remember", ariaLabel: "How far the approval goes" },
    REMEMBER.map(([label]) => element("option", label)),
  );
  const label = editing ? "Approve as edited" : matter.reason === "repeat" ? "Run it again" : "Approve";
  const deny = ({ words }) => card.send("Denied", "deny", { reason: words.value.trim() || null });
  return [
    form(
      card,
      "approve",
      approve,
      editing && editors(matter),
      remember,
      submit(label, "primary", { disabled: card.typed }),
    ),
    !editing && form(card, "deny", deny, field(card, "Reason, if you deny it"), submit("Deny", "danger")),
    editing
      ? links(mode(card, "Back", null))
      : links(mode(card, "Edit arguments", "edit"), mode(card, "Give a result instead", "answer")),
  ];
}

const links = (...buttons) => element("p.links", buttons);

function question(card) {
  const { choices } = card.matter.arguments;
  const pick = ({ target }) => {
    target.form.elements.words.value = "";
    card.change({ typed: false, fault: null });
  };
  const choice = (text) =>
    element(
      "label.choice",
      element("input", { type: "radio", name: "choice", value: text, oninput: pick }),
      literal(text),
    );
  const offered = Array.isArray(choices) && choices.length > 0;
  const answer = ({ words }) => {
    const chosen = words.value.trim() || new FormData(words.form).get("choice");
    card.send("Answered", "answer", {
      result: needed(chosen, offered ? "Choose or type an answer first." : "Type an answer first."),
    });
  };
  const unpick = ({ target }) =>
    target.name === "words" && target.form.querySelectorAll("[type=radio]").forEach((radio) => (radio.checked = false));
  const asked = form(
    card,
    "answer",
    answer,
    offered &&
      element(
        "div.choices",
        { role: "radiogroup", ariaLabel: "Choices" },
        choices.map((each) => choice(editable(each))),
      ),
    field(card, offered ? "Or another answer" : "Your answer"),
    submit("Answer", "primary"),
    verb(card, "Decline", "danger", "Declined", "deny"),
  );
  return Object.assign(asked, { oninput: unpick });
}

function verdict(card) {
  const about = { matter_id: card.matter.id };
  const happened = ({ words }) =>
    card.send("Recorded: it happened", "resolve", {
      ...about,
      verdict: "happened",
      result: words.value.trim() ? jsonOrText(words.value) : null,
    });
  return [
    form(card, "happened", happened, field(card, "Its result, if you know it"), submit("It happened")),
    element(
      "div.actions",
      verb(card, "It didn't: run it", "", "Recorded: it didn't happen, so it runs", "resolve", {
        ...about,
        verdict: "did_not_happen",
      }),
      verb(card, "I can't tell", "", "Recorded: its effect is unknown", "resolve", { ...about, verdict: "unknown" }),
    ),
  ];
}

function signal(card) {
  const send = ({ words }) =>
    card.send("Signal sent", "signal", {
      key: card.matter.signal,
      value: jsonOrText(needed(words.value, "Type a value first, or null for none.")),
    });
  return form(
    card,
    "signal",
    send,
    field(card, "Value, as JSON or text"),
    submit("Send signal", "primary"),
    abort(card),
  );
}

const delivery = (card) =>
  element(
    "div.actions",
    verb(card, "Try again", "primary", "Being tried again", "retry"),
    abort(card, "Give up", "Given up"),
  );
const abortOnly = (card) => element("div.actions", abort(card));

function release(card) {
  const agreed = element(
    "label.choice",
    element("input", { type: "checkbox", required: true }),
    "I have aborted what must not happen twice",
  );
  return form(
    card,
    "release",
    () => card.send("Released", "release"),
    agreed,
    submit("Release all held work", "primary"),
  );
}

// By reason: the words after the name, what more there is to say, and the controls.
const KINDS = {
  approval: ["needs your approval", null, approval],
  repeat: [
    "may already have happened",
    () => "The same call was cut off before, and its effect is unknown. Running it again could do it twice.",
    approval,
  ],
  interrupted: [
    "was cut off. Did it happen?",
    () => "The process ended while it ran. Look at what it acts on, and say what you find.",
    verdict,
  ],
  signal: ["waits for a signal", ({ signal }) => ["Its key is ", element("code", literal(signal)), "."], signal],
  undelivered: ["could not deliver", ({ detail }) => `It ${detail}`, delivery],
  restored: [
    "is held",
    () => "Another copy of this store may have done it already. Abort it, or release the store's work.",
    abortOnly,
  ],
  stalled: [
    "is stalled",
    ({ detail }) => `It ${detail}. It goes on when an application that has its code opens the store.`,
    abortOnly,
  ],
  release: ["This store's work is held", ({ detail }) => detail, release],
};

function asker({ conversations, callers, since, expires_at, task_id }) {
  const [top, own] = [conversations[0], conversations.at(-1)];
  const who = !own
    ? "The application"
    : own === top
      ? `Agent ${own.agent ?? "of this store"}`
      : `Subagent ${own.agent}`;
  const where = [callers.length > 0 && `, through ${callers.join(" › ")}`, top && [", in ", linkTo(top)]];
  return element(
    "p.asker",
    element("span", who, where),
    element("span", `${moment(since)} · ${task_id}`),
    expires_at && element("strong", `Expires ${moment(expires_at)}`),
  );
}

// `card` has its `matter`, its state, `change(state, refocus)` and `send(words when done, verb, body)`.
export function cardNode(card) {
  const { matter, settled } = card;
  const asks = matter.name === "ask_user" && matter.reason === "approval";
  const [title, explain, controls] = asks
    ? ["A question for you", null, question]
    : (KINDS[matter.reason] ?? KINDS.approval);
  const name = !asks && matter.name;
  return element(
    `div.card.${settled ? "settled" : "approval"}`,
    { role: "group", tabIndex: -1, ariaLabel: [name, title].filter(Boolean).join(" ") },
    element("p.title", name && [element("code", name), " "], title),
    matter.task_id && asker(matter),
    explain && element("p.explained", explain(matter)),
    asks
      ? element("p.question", literal(matter.arguments.question ?? ""))
      : card.mode !== "edit" && argumentList(matter.arguments),
    element(
      "div.controls",
      // Hidden but not removed once it is settled, so that the card keeps its size.
      element(
        "div.choosing",
        { inert: Boolean(settled) },
        controls(card),
        card.fault && element("p.fault", { role: "alert" }, card.fault),
      ),
      settled && element("p.stamp", settled),
    ),
  );
}
