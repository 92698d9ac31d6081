// Mirrors workbench/units.py, for the numbers that are computed in the browser.

const FORMATS = [0, 1, 2].map(
  (digits) =>
    new Intl.NumberFormat("en-US", {
      minimumFractionDigits: digits,
      maximumFractionDigits: digits,
      roundingMode: "halfEven",
    }),
);

function threeDigits(value) {
  return FORMATS[value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2].format(value);
}

export function duration(us) {
  if (us >= 999500) return `${threeDigits(us / 1e6)} s`;
  if (us >= 999.5) return `${threeDigits(us / 1e3)} ms`;
  return us ? `${threeDigits(us)} µs` : "0";
}

export function size(bytes) {
  const [unit, power] =
    [
      ["GiB", 30],
      ["MiB", 20],
      ["KiB", 10],
    ].find(([, n]) => bytes >= 2 ** n) ?? [];
  return unit ? `${threeDigits(bytes / 2 ** power)} ${unit}` : `${bytes} B`;
}

export const counted = (count, noun) => `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
