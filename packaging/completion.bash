# Completion for ckptfs.
# shellcheck shell=bash

_ckptfs_options=(
    mp= tp= pp= vpp= ep= dp= stages= 'dtype='{fp32,fp16,bf16} bits= groups=
    'quant='{int8,row8,row4,fp8,fp8_block,w8a16,w4a16,q8_0,q4_0,q4_k_m,q6_k}
    'extra_grouping='{on,off} 'optimizer='{keep,drop} 'as='{hf,megatron,llama,deepspeed,torchtitan,gguf}
    'format='{torch,torch_dist}
    'dialect='{te,local,llama2,llama3} family= rules= 'qkv='{blocks,interleaved} heads= kv_heads= vocab=
    'weights='{model,master} lora=merge base= vocab_multiple= 'unknown='{refuse,replicate} 'replicas='{check,first,mean} config= ignore=
    'strict='{on,off} cache_dir= cache_max=
    'cache='{auto,all,off} 'device='{auto,cpu,cuda} 'crc='{on,off} 'io='{auto,direct,cached} save= allow_other
)

# Completes the last option of a list. Readline replaces only $2, which starts after the last "=".
_ckptfs_complete_list() {
    local list=$1 replaced=$2 last=${1##*,} option
    local kept=$((${#list} - ${#replaced}))
    for option in "${_ckptfs_options[@]}"; do
        [[ $option == "$last"* ]] || continue
        option=${list%"$last"}$option
        COMPREPLY+=("${option:kept}")
    done
    [[ $last =~ ^(rules|cache_dir|save)= ]] || compopt -o nospace +o default 2>/dev/null
    return 0
}

_ckptfs() {
    local line=${COMP_LINE:0:COMP_POINT} words offered=
    read -ra words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    local word=${words[-1]} before=${words[-2]}
    COMPREPLY=()
    if [[ $line == *" -- "* ]]; then
        [[ $before == -- ]] && mapfile -t COMPREPLY < <(compgen -c -- "$word")
        return 0
    elif [[ $before =~ ^(-o|--options|-b|--second)$ ]]; then
        _ckptfs_complete_list "$word" "$2"
        return
    elif [[ $word == -* ]]; then
        case ${words[1]} in
        inspect) offered=--json ;;
        verify) offered=--second ;;
        export | warm) offered=--alone ;;
        run | cache) ;;
        -*) offered="--version --foreground" ;;
        *) offered=--foreground ;;
        esac
        offered+=" --options --help"
    elif ((${#words[@]} == 2)); then
        offered="mount run inspect verify export warm cache"
        compopt -o plusdirs 2>/dev/null
    elif [[ $before == cache ]]; then
        offered="show prune clear"
    fi
    mapfile -t COMPREPLY < <(compgen -W "$offered" -- "$word")
}

complete -o default -F _ckptfs ckptfs
