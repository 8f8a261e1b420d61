# The part of manylinux-cpu that every Python shares. It has no Python, so extend that one instead.
description: glibc 2.28, GCC 14
backend: cpu
image: debian:13-slim
# Of the image. The wheels that it builds need only 2.28.
glibc: 2.41
platforms: [linux/amd64]
packages: [ca-certificates, git, make, ninja-build, pkgconf]
conda_environments:
  gcc: [binutils, gcc=14, gxx=14, sysroot_linux-64=2.28]
  # The newest C++ and GCC libraries that every manylinux_2_28 system has.
  baseline: [libgcc-ng=7.5, libstdcxx-ng=7.5]
setup:
  # A wheel takes what it can from its user's libstdc++, and holds a private copy of the newer parts.
  # The locales and the standard streams must exist once in a process, so those are never copied.
  - |
    cd "$(dirname "$(gcc -print-libgcc-file-name)")"
    cat > newer.cpp <<'END'
    #include <ios>
    #include <locale>
    namespace std {
    #define FACET(...) template const __VA_ARGS__* __try_use_facet<__VA_ARGS__>(const locale&) noexcept;
    #define FACETS(C) FACET(ctype<C>) FACET(codecvt<C, char, mbstate_t>) FACET(collate<C>) \
      FACET(numpunct<C>) FACET(num_get<C>) FACET(num_put<C>) FACET(messages<C>) \
      FACET(moneypunct<C, false>) FACET(moneypunct<C, true>) FACET(money_get<C>) FACET(money_put<C>) \
      FACET(__timepunct<C>) FACET(time_get<C>) FACET(time_put<C>)
    FACETS(char) FACETS(wchar_t)
    static ios_base::Init streams __attribute__((init_priority(101)));
    __attribute__((weak)) void ios_base_library_init() {}
    }
    END
    for abi in 0 1; do g++ -c -O2 -fPIC -D_GLIBCXX_USE_CXX11_ABI=$abi newer.cpp -o newer$abi.o; done
    cp libstdc++.a libstdc++_nonshared.a
    ar dD libstdc++_nonshared.a globals_io.o ios_init.o locale_init.o cow-locale_init.o localename.o \
      locale-inst.o wlocale-inst.o cxx11-locale-inst.o cxx11-wlocale-inst.o eh_globals.o
    ar rsD libstdc++_nonshared.a newer1.o newer0.o
    rm newer* libstdc++.so libgcc_s.so libgomp.so
    old=/opt/conda/baseline/lib
    echo "GROUP($old/libstdc++.so.6 -lstdc++_nonshared)" > libstdc++.so
    echo "GROUP($old/libgcc_s.so.1 -lgcc)" > libgcc_s.so
    ln -s ../../../libgomp.so.1 libgomp.so
    # conda's GCC would write its own folder into every library, and search it before these.
    rm -f conda.specs
    sed -i 's|%{!static:-rpath [^}]*}|--exclude-libs libstdc++_nonshared.a|' specs
  # The compiler finds Debian's `packages` after its own files. Their libraries use a newer glibc
  # than the linker sees, so it must not look for their symbols. The wheel's tag will show that need.
  - |
    cd "$(dirname "$(gcc -print-libgcc-file-name)")"
    add() { grep -qx "\*$1:" specs && sed -i "/^\*$1:\$/{n;s|\$| $2|}" specs; }
    add cpp "-idirafter /usr/local/include -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include"
    add link_libgcc "-L/usr/local/lib -L/usr/lib/x86_64-linux-gnu -L/usr/lib"
    add link --allow-shlib-undefined
  # Many packages bring libc6-dev, whose headers and libraries do not mix with those of glibc 2.28.
  # After each installation they are put away, unless a compiler of Debian's is there to need them.
  - |
    cat > /usr/local/sbin/hide-debian-libc <<'END'
    hidden=/var/lib/debian-libc.tar
    for compiler in /usr/libexec/gcc/*/*/collect2 /usr/lib/llvm-*/bin/clang; do
      [ -e "$compiler" ] || continue
      [ ! -f $hidden ] || { tar -C / --skip-old-files -xf $hidden && rm $hidden; }
      exit
    done
    [ -f /usr/include/stdio.h ] || exit 0
    dpkg-query --listfiles libc6-dev | while read -r file; do
      case $file in /usr/include/* | /usr/lib/*) [ -d "$file" ] || echo "${file#/}" ;; esac
    done | tar -C / --remove-files -cf $hidden -T -
    END
    echo 'DPkg::Post-Invoke { "sh -e /usr/local/sbin/hide-debian-libc"; };' > /etc/apt/apt.conf.d/hide-debian-libc
# The stack's torch is the only one that a process may load.
external_libraries: [libtorch.so*, libtorch_*, libc10.so*, libc10_*]
runtime:
  packages: [ca-certificates, libgomp1]
