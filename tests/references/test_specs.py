from oprkit.testing import generate_tests

test_spec = generate_tests()
