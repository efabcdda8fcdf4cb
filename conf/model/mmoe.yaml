defaults:
  - shared_bottom
  - _self_

name: mmoe
experts: 12
