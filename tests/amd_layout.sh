# Moves Debian's ROCm to where AMD's packages put theirs. Each section names the package that it follows.
# On a system image, which has no compiler, only the first section applies.
root=/opt/rocm-7.2.3 system=/usr/lib/x86_64-linux-gnu

# rocm-core and hip-runtime-amd. No file of /etc/ld.so.conf.d names the libraries' folder.
mkdir -p $root/.info $root/bin $root/lib
echo 7.2.3 > $root/.info/version
update-alternatives --install /opt/rocm rocm $root 1
mv $system/libamdhip64.so* $root/lib
ldconfig
[ -x /usr/bin/hipcc ] || exit 0

# rocm-llvm. clang reads NAME.cfg from the folder of its real file, so that file is a copy.
debian=/usr/lib/llvm-17 bin=$root/lib/llvm/bin
mkdir -p $bin
ln -s ./lib/llvm $root/llvm
ln -s $debian/lib $root/lib/llvm/lib
ln -s lib/llvm/lib/clang/17/amdgcn $root/amdgcn
cp $debian/bin/clang $bin/clang-17
ln -s clang-17 $bin/clang
for name in clang++ clang-cl clang-cpp; do ln -s clang $bin/$name; done
ln -s $debian/bin/amdgpu-arch $debian/bin/clang-offload-* $debian/bin/ld.lld $debian/bin/ll* $bin
printf '%s\n' -Wl,--enable-new-dtags "--rocm-path='<CFGDIR>/../../..'" -frtlib-add-rpath > $bin/rocm.cfg
for name in clang clang++ clang-17 clang-cl clang-cpp; do echo @rocm.cfg > $bin/$name.cfg; done
rm /usr/bin/clang*-17
# Called as amdNAME, this program starts the NAME that lies beside it.
gcc -x c - -o $bin/amdllvm <<END
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int main(int count, char **words) {
    if (asprintf(words, "$bin/%s", basename(words[0]) + strlen("amd")) > 0) execv(words[0], words);
    perror(words[0]);
    return 1;
}
END
for name in amdclang amdclang++ amdclang-cl amdclang-cpp amdlld; do
    ln -s amdllvm $bin/$name
    ln -s ../lib/llvm/bin/$name $root/bin
done

# hipcc. It calls lib/llvm/bin/clang++, and only AMD's meta-packages link it into /usr/bin.
mv /usr/bin/hipcc.pl $root/bin/hipcc
mv /usr/bin/hipconfig.pl $root/bin/hipconfig
mv /usr/bin/hipvars.pm /usr/bin/rocm_agent_enumerator /usr/bin/rocminfo $root/bin
rm /usr/bin/hipcc /usr/bin/hipconfig
chmod +x $root/bin/hipcc $root/bin/hipconfig
sed -i -E 's|(/clang\+*)-17|\1|; s|ROCM_PATH/llvm/bin|ROCM_PATH/lib/llvm/bin|' $root/bin/hip*

# hip-dev.
mkdir -p $root/include $root/share $root/lib/cmake
mv /usr/include/hip $root/include
mv /usr/share/hip $root/share
mv $system/cmake/hip $system/cmake/hip-lang $root/lib/cmake
sed -i -e "s|HIP_CLANG_ROOT \"/usr\"|HIP_CLANG_ROOT \"$root/llvm\"|" -e "s|\"/usr\"|\"$root\"|" \
    -e 's|lib/x86_64-linux-gnu|lib|' -e 's|\.\./\.\./\.\./\.\./|../../../|' $root/lib/cmake/hip*/hip*.cmake
