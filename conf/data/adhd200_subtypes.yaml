# ADHD-200 with three classes: controls, and ADHD of the combined and the inattentive kind.
defaults:
  - adhd200
  - _self_

tasks:
  - {name: diagnosis, column: DX, classes: {control: 0, combined: 1, inattentive: 3}}
