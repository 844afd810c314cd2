//! CRI's answers, execs and logs.
