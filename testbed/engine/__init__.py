"""Running a plan. The modules here serve both engines; `simulate` and `emulate` hold what is each one's own."""
