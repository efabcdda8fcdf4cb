# ABIDE I with four tasks: autism, age, sex and full-scale IQ.
defaults:
  - abide
  - _self_

tasks:
  - {name: asd, column: DX_GROUP, cases: 1, controls: 2}
  - {name: age, column: age}
  - {name: sex, column: sex, cases: Male, controls: Female}
  - {name: iq, column: FIQ}
