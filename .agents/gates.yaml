# The settings that all gates share, which docs/gates.md explains. Each gate's own threshold is in its spec.
pairs: {cuda: 2, cpu: 9, score: 6}
accuracy: {same_top: 0.90, kl: 0.20, warning_kl: 0.15, draws: 3, positions: 128, top_tokens: 64}
quiet:
  seconds: 5
  patience_seconds: 600
  foreign_cpu: 0.10
  throttled: 0.01
  gpu_utilisation: 0.05
  attempts: 24
score:
  degraded_below: 0.90
  guard: 0.98
  least_gain: 0.02
  difficulty_slope: 8
  most_difficulty: 1.5
  most_inflation: 2
  labels: [[XL, 0.18], [L, 0.10], [M, 0.06], [S, 0.035], [XS, 0]]
copycat:
  least_lines: 15
  least_function_tokens: 80
  copy: {containment: 0.85, strikes: 2}
  warning: {containment: 0.75, function: 0.92, function_needs_containment: 0.15, strikes: 1}
  review: {containment: 0.40, levenshtein: 0.70, cosine: 0.60, function: 0.60}
  judge_confidence: 0.85
  block_at: 3
