// Formatting of numbers, dates and messages.

export const formatPercent = (fraction) => (fraction == null ? "–" : `${Math.round(fraction * 100)}%`);

export const formatNumber = (number) => number.toLocaleString("en");

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const formatSentence = (text) =>
  text.replace(/^[a-z]/, (letter) => letter.toUpperCase()).replace(/(?<![.?])$/, ".");

/** An image's dimensions and file size, where known. */
export function formatImageSize({ width, height, byte_count: byteCount }) {
  const fileSize = byteCount >= 1e6 ? `${(byteCount / 1e6).toFixed(1)} MB` : `${Math.ceil(byteCount / 1e3)} kB`;
  return [width && `${width} × ${height}`, byteCount && fileSize].filter(Boolean).join(" · ");
}

/** The form in which spellings of one label are equal, like the service's `fold_text`. */
export const foldText = (text) => text.toUpperCase().toLowerCase().normalize().trim().replace(/\s+/g, " ");
