# Tab completion for runutils. Turn it on, after compinit, with: eval "$(TOOL --completions zsh)"

(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }

# Added to, not reset: tools that were installed one by one each bring a copy of this script.
typeset -gA _runutils_takes _runutils_described _runutils_operands

_runutils_option() {
    emulate -L zsh
    local spelling key
    for spelling in $@[4,-1]; do
        key="$1 $spelling"
        [[ -n $_runutils_takes[$key] ]] || _runutils_described[$1]+=$spelling:$3$'\n'
        _runutils_takes[$key]=$2
    done
}

_runutils_command() {
    emulate -L zsh
    _runutils_operands[$1]=$2
    compdef _runutils ${1%% *}
}

# Read a word of options. If one takes a value, set `takes`, and `attached` to the rest.
_runutils_read_options() {
    local spelling=${1%%=*} rest=${1#-} key found
    while [[ -n $rest ]]; do
        if [[ $1 == --* ]]; then rest=${1#$spelling}; else spelling=-$rest[1] rest=$rest[2,-1]; fi
        key="$tool $spelling"
        found=${_runutils_takes[$key]-flag}
        case $found in
            flag) ;;
            mode*) operands=${found#mode } ;;
            *) takes=$found attached=$rest; return ;;
        esac
        [[ $1 != --* ]] || return 0
    done
}

_runutils_value() {
    local expl
    case $takes in
        files) _files ;;
        directories) _files -/ ;;
        variables) _parameters -g '*export*' ;;
        commands) _cmdstring ;;
        list*) compset -P '*,'; _wanted values expl value compadd -- ${=takes#list} ;;
        words*) _wanted values expl value compadd -- ${=takes#words} ;;
    esac
}

# Quotes, ~ and a leading variable are understood. Nothing on the line is ever run.
_runutils_jobs() {
    local queue=${(Q)directory} expl
    local -a match mbegin mend ids
    [[ $queue == \~(|/*) ]] && queue=$HOME$queue[2,-1]
    [[ $queue == (#b)\$(\{|)([A-Za-z_][A-Za-z_0-9]#)(\}|)(*) ]] && queue=${(P)match[2]}$match[4]
    ids=(${queue:-${NQDIR:-.}}/,[0-9a-f](#c11).<->(N:t))
    _wanted jobs expl 'job id' compadd -a ids
}

_runutils_subcommands() {
    local -a names=(${(M)${(k)_runutils_operands}:#$tool *}) expl
    _wanted commands expl subcommand compadd -- ${names#* }
}

# Complete as if the line began at word $1.
_runutils_wrapped() {
    shift $(( $1 - 1 )) words
    (( CURRENT -= $1 - 1 ))
    _normal -p $service
}

_runutils() {
    local tool=${service:t} takes='' directory='' ended='' attached word expl
    local -i position=2
    local subcommand="$tool $words[2]"
    if (( CURRENT > 2 )) && [[ -n $_runutils_operands[$subcommand] ]]; then
        tool=$subcommand position=3
    fi
    local operands=$_runutils_operands[$tool]
    for (( ; position < CURRENT; position++ )); do
        word=$words[position] attached=''
        if [[ -n $takes ]]; then
            attached="=$word"
        elif [[ -z $ended && $word == -- ]]; then
            ended=yes
        elif [[ -z $ended && $word == -?* ]]; then
            _runutils_read_options $word
        elif [[ $operands == command ]]; then
            _runutils_wrapped $position
            return
        elif [[ $operands == queue ]]; then
            operands=command ended=''
        fi
        if [[ -n $attached ]]; then
            [[ $takes != directories ]] || directory=${attached#=}
            takes=''
        fi
    done
    if [[ -z $takes$ended && $PREFIX == -?* ]]; then
        attached=''
        _runutils_read_options $PREFIX
        if [[ -n $attached ]]; then compset -p $(( $#PREFIX - ${#attached#=} )); else takes=''; fi
    fi
    if [[ -n $takes ]]; then
        _runutils_value
    elif [[ -z $ended && $PREFIX == -* ]]; then
        local -a described=(${(f)_runutils_described[$tool]})
        _describe -t options option described
    else
        case $operands in
            command) _runutils_wrapped $CURRENT ;;
            jobs) _runutils_jobs ;;
            subcommand) (( CURRENT == 2 )) && _runutils_subcommands ;;
            *) return 1 ;;
        esac
    fi
}
