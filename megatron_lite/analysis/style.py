"""The report's style sheet. Its colours are distinguishable with common colour blindness."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f7f9; --card: #fff; --ink: #1b2330; --faint: #5f6b7c; --rule: #e3e7ed;
  --cold: #e6edf5; --hot: #c8321e;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #12161c; --card: #1b212a; --ink: #e6eaf0; --faint: #97a3b4; --rule: #2d3643;
    --cold: #28323f; --hot: #ff6b4a;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 1160px; margin: 0 auto; padding: 20px 24px 40px;
  background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif;
}
h1 { margin: 0 0 14px; font-size: 21px; }
h2 { margin: 24px 0 10px; font-size: 16px; }
h1, h2, td, .legend span { overflow-wrap: anywhere; }
figure, .card {
  margin: 0 0 12px; padding: 12px 16px; overflow-x: auto;
  background: var(--card); border: 1px solid var(--rule); border-radius: 8px;
}
figcaption { margin-bottom: 6px; font-weight: 600; }
.pairs {
  display: grid; gap: 0 12px;
  grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr));
}
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th { color: var(--faint); font-size: 12px; font-weight: 500; white-space: nowrap; }
th, td { padding: 4px 16px 4px 0; text-align: left; vertical-align: top; }
td { min-width: 72px; border-top: 1px solid var(--rule); }
section { padding: 8px 0; border-top: 1px solid var(--rule); }
.text {
  display: grid; grid-template-columns: 120px minmax(0, 1fr); align-items: baseline; padding: 3px 0;
}
.text span, summary { color: var(--faint); font-size: 12px; }
pre { max-height: 20em; margin: 0; overflow: auto; white-space: pre-wrap; overflow-wrap: anywhere; }
.alert { border-left: 4px solid var(--hot); }
.note, .legend { margin: 6px 0 0; color: var(--faint); font-size: 12px; }
.legend span { display: inline-block; margin-right: 14px; }
i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 2px; }
i, .bar div { background: var(--colour); }
.bar { display: flex; height: 20px; border-radius: 4px; overflow: hidden; }
svg { display: block; width: 100%; max-height: 380px; }
text { fill: var(--faint); font-size: 11px; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: var(--colour); stroke-width: 1.6; stroke-linejoin: round; }
circle { fill: var(--colour); }
.heat { --colour: color-mix(in oklab, var(--hot) var(--heat), var(--cold)); fill: var(--colour); }
.low { --hot: #2b7bba; }
rect.heat { shape-rendering: crispEdges; }
.c0 { --colour: #2b7bba; } .c1 { --colour: #e69f00; } .c2 { --colour: #009e73; }
.c3 { --colour: #cc79a7; } .c4 { --colour: #d55e00; } .c5 { --colour: #56b4e9; }
.c6 { --colour: #8a6fd1; } .c7 { --colour: #8b95a3; }
"""
