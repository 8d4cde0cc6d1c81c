// Polls `/state`, so that every tab follows edits, training and sync wherever they were started.

import { getJson, postJson, sleep } from "./api.js";
import { scheduleRender } from "./dom.js";
import { runChange } from "./edits.js";
import { invalidateQueries } from "./queries.js";
import { getViewState, updateViewState } from "./router.js";

const POLL_MILLISECONDS = 1000;
const STORAGE_KEY = "training";

/** `state` is the last body of `/state`. `outcome` is the status of a training that ended while the page was open. */
export const serviceStatus = { state: null, outcome: null, isReachable: true };
let startCount = 0;

export const isTraining = () => serviceStatus.state?.training.state === "running";

/** Whether another training starts when the running one ends. */
export const isTrainingQueued = () => Boolean(getViewState(STORAGE_KEY).isQueued);

/** Start a training. One that is already running has not seen the latest edits, so another is queued behind it. */
export const startTraining = ({ force = false } = {}) =>
  runChange(async () => {
    try {
      const training = await postJson("train", { query: { force } });
      startCount += 1;
      Object.assign(serviceStatus, { state: { ...serviceStatus.state, training }, outcome: null });
    } catch (error) {
      if (error.status !== 409) throw error;
      updateViewState({ isQueued: true }, STORAGE_KEY);
    }
  });

function applyState(state) {
  const previous = serviceStatus.state;
  const isRunning = state.training.state === "running";
  const hasChanged = previous && (previous.library !== state.library || previous.model !== state.model);
  if (hasChanged || !serviceStatus.isReachable) invalidateQueries();
  if (isRunning) serviceStatus.outcome = null;
  else if (isTrainingQueued()) {
    updateViewState({ isQueued: false }, STORAGE_KEY);
    startTraining();
  } else if (isTraining()) serviceStatus.outcome = state.training;
  if (!serviceStatus.isReachable || JSON.stringify(previous) !== JSON.stringify(state)) scheduleRender();
  Object.assign(serviceStatus, { state, isReachable: true });
}

export async function pollState() {
  for (; ; await sleep(POLL_MILLISECONDS)) {
    if (document.hidden && !isTrainingQueued()) continue;
    const startCountBefore = startCount;
    try {
      const state = await getJson("state");
      if (startCount === startCountBefore) applyState(state); // Otherwise the response predates the training.
    } catch {
      serviceStatus.isReachable = false;
      scheduleRender();
    }
  }
}
