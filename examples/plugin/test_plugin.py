from oprkit_example import SPECS

from oprkit.testing import generate_tests

test_own_cases = generate_tests(SPECS)
test_built_in_cases = generate_tests(algorithms=["short_rows"])
