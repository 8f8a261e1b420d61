OBJECTS := $(patsubst %.cu,%.o,$(sort $(wildcard *.cu)))
TARGETS := $(addprefix --offload-arch=,$(subst ;, ,$(GPUS)))

install: $(OBJECTS)
	mkdir -p "$(PREFIX)/motor"
	clang++-17 -shared -s -o "$(PREFIX)/motor/libkernels.so" $^ -lamdhip64

%.o: %.cu
	$(LAUNCHER) clang++-17 -x hip -O3 -std=c++17 -fPIC $(TARGETS) -c -o $@ $<
