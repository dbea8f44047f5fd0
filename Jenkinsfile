// The scripts receive the parameters as environment variables. Keep every `sh` argument a
// single-quoted constant, because Groovy interpolates parameters into double-quoted strings.
def isNightly() {
    return currentBuild.getBuildCauses('hudson.triggers.TimerTrigger$TimerTriggerCause').size() > 0
}

pipeline {
    agent any

    options {
        disableConcurrentBuilds()
        skipDefaultCheckout()
        timeout(time: 3, unit: 'HOURS')
    }

    // The nightly run builds and verifies on the newest base image. It does not push.
    triggers {
        cron('H 3 * * *')
    }

    parameters {
        string(name: 'REGISTRY', description: 'Host and namespace to push to. Empty: do not push.')
        string(name: 'IMAGE', description: 'Image name. Empty: kimi-mi300x.')
        string(name: 'TAG', description: 'Image tag. Empty: derived from the commit and the base image.')
        string(name: 'BASE_IMAGE', description: 'vLLM image to patch. Empty: as in Dockerfile.mi300x.')
        string(name: 'NIGHTLY_BASE_IMAGE', description: 'vLLM image to patch in the nightly run. Empty: vllm/vllm-openai-rocm:nightly.')
        string(name: 'DRAFT_MODEL', description: 'Hugging Face repository of the draft model, or "none". Empty: as in Dockerfile.mi300x.')
        string(name: 'DRAFT_REVISION', description: 'Branch or commit of DRAFT_MODEL. Empty: main.')
        string(name: 'GPU_ARCH', description: 'gfx942 (MI300X) or gfx950 (MI355X). Empty: gfx942.')
        string(name: 'REGISTRY_CREDENTIALS_ID', description: 'Username and password for the registry. Optional.')
        string(name: 'HF_CREDENTIALS_ID', description: 'Secret text with a Hugging Face token. Optional.')
        choice(name: 'ENGINE', choices: ['docker', 'podman', 'buildah'], description: 'Container tool on the agent.')
    }

    environment {
        REGISTRY = "${isNightly() ? '' : params.REGISTRY ?: ''}"
        IMAGE = "${params.IMAGE ?: ''}"
        TAG = "${isNightly() ? '' : params.TAG ?: ''}"
        BASE_IMAGE = "${isNightly() ? params.NIGHTLY_BASE_IMAGE ?: 'vllm/vllm-openai-rocm:nightly' : params.BASE_IMAGE ?: ''}"
        DRAFT_MODEL = "${params.DRAFT_MODEL ?: ''}"
        DRAFT_REVISION = "${params.DRAFT_REVISION ?: ''}"
        GPU_ARCH = "${params.GPU_ARCH ?: ''}"
        ENGINE = "${params.ENGINE ?: ''}"
    }

    stages {
        stage('Checkout') {
            steps {
                checkout scm
                dir('reports') { deleteDir() }
            }
        }
        stage('Build') {
            steps {
                withCredentials(params.HF_CREDENTIALS_ID ? [
                    string(credentialsId: params.HF_CREDENTIALS_ID, variable: 'HF_TOKEN')
                ] : []) {
                    sh 'deploy/build'
                }
            }
        }
        stage('Verify') {
            steps {
                sh 'deploy/verify'
            }
            post {
                always {
                    archiveArtifacts artifacts: 'reports/kpatch.diff,reports/kpatch-short.diff,reports/fingerprint', allowEmptyArchive: true
                    junit 'reports/kpatch-verify.xml'
                }
            }
        }
        stage('Push') {
            when {
                expression { params.REGISTRY && !isNightly() }
            }
            steps {
                withCredentials(params.REGISTRY_CREDENTIALS_ID ? [
                    usernamePassword(credentialsId: params.REGISTRY_CREDENTIALS_ID,
                                     usernameVariable: 'REGISTRY_USER',
                                     passwordVariable: 'REGISTRY_PASSWORD')
                ] : []) {
                    sh 'deploy/push'
                }
            }
        }
    }
}
