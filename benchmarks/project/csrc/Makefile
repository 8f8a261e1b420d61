OBJECTS := $(patsubst %.cpp,%.o,$(sort $(wildcard *.cpp)))

install: $(OBJECTS)
	mkdir -p "$(PREFIX)/motor"
	$(CXX) -shared -s -o "$(PREFIX)/motor/libkernels.so" $^

%.o: %.cpp top_k.h
	$(CXX) -O3 -std=c++20 -fPIC -c -o $@ $<
