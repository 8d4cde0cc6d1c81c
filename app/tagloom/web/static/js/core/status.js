// Polls `/state`, so that every tab follows edits, imports, training and sync wherever they were started.

import { getJson, postJson } from "./api.js";
import { scheduleRender } from "./dom.js";
import { runChange } from "./edits.js";
import { invalidateQueries } from "./queries.js";
import { getViewState, updateViewState } from "./router.js";

const POLL_MILLISECONDS = 1000;
const STORAGE_KEY = "training";

/** `state` is the last body of `/state`. `outcome` is the status of a training that ended while the page was open. */
export const serviceStatus = { state: null, outcome: null, isReachable: true };
let lastSequenceNumber = 0;

export const isTraining = () => serviceStatus.state?.training.state === "running";

/** Whether another training starts when the running one ends. */
export const isTrainingQueued = () => Boolean(getViewState(STORAGE_KEY).queuedOptions);

/** Start a training. One that is already running has not seen the latest edits, so another is queued behind it. */
export const startTraining = ({ force = false, activate = true } = {}) =>
  runChange(async () => {
    try {
      const training = await postJson("train", { query: { force, activate: String(activate) } });
      lastSequenceNumber += 1;
      updateViewState({ lastOptions: { activate } }, STORAGE_KEY);
      Object.assign(serviceStatus, { state: { ...serviceStatus.state, training }, outcome: null });
    } catch (error) {
      if (error.status !== 409) throw error;
      updateViewState({ queuedOptions: { force, activate } }, STORAGE_KEY);
    }
  });

/** Repeat the last training that this tab started, and publish its version even if it is worse. */
export const forceTraining = () => startTraining({ ...getViewState(STORAGE_KEY).lastOptions, force: true });

/** Changes whenever the result of a query may have. */
const getFingerprint = ({ library, model, versions }) => JSON.stringify([library, model, versions]);

function applyState(state) {
  const previous = serviceStatus.state;
  const isRunning = state.training.state === "running";
  const hasChanged = previous && getFingerprint(previous) !== getFingerprint(state);
  if (hasChanged || !serviceStatus.isReachable) invalidateQueries();
  if (isRunning) serviceStatus.outcome = null;
  else if (isTrainingQueued()) {
    startTraining(getViewState(STORAGE_KEY).queuedOptions);
    updateViewState({ queuedOptions: undefined }, STORAGE_KEY);
  } else if (isTraining()) serviceStatus.outcome = state.training;
  if (!serviceStatus.isReachable || JSON.stringify(previous) !== JSON.stringify(state)) scheduleRender();
  Object.assign(serviceStatus, { state, isReachable: true });
}

/** Poll now. */
export async function readState() {
  const sequenceNumber = (lastSequenceNumber += 1);
  try {
    const state = await getJson("state");
    if (sequenceNumber === lastSequenceNumber) applyState(state); // Otherwise a later poll or training supersedes it.
  } catch {
    serviceStatus.isReachable = false;
    scheduleRender();
  }
}

/** Resolves after the first poll. A query that is sent earlier could miss a change that no later poll reports. */
export async function startPolling() {
  const poll = async () => {
    if (!document.hidden || isTrainingQueued()) await readState();
    setTimeout(poll, POLL_MILLISECONDS);
  };
  await readState();
  setTimeout(poll, POLL_MILLISECONDS);
}
