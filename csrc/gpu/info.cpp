#include "ember.h"

const char* ember_targets() { return EMBER_TARGETS; }
